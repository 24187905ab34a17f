#!/usr/bin/env bash
# Submit a reproduction chain: an array of tasks x seeds for each stage, which starts once the one before has succeeded.
#
#   SEEDS="0 1 2" SBATCH_FLAGS="--gpus-per-node 1 --cpus-per-task 4 --time 4:00:00" \
#     SBATCH_FLAGS_in_domain="--gpus-per-node 8" bash slurm/submit.sh scripts/reproduce_routed.sh data runs/routed
#
# Each seed writes to OUTPUT_DIR/seed-N. Submitted again, the chain skips what is done and resumes the rest.
# SBATCH_FLAGS are for every job, SBATCH_FLAGS_<stage> for one stage. The variables of job.sh and chain.sh apply too.
set -euo pipefail
source "$(dirname "$0")/../scripts/env.sh"
if [ $# -lt 3 ] || [ ! -f "$1" ]; then
  echo "usage: bash $0 CHAIN_SCRIPT DATA_DIR OUTPUT_DIR [--reduced]" >&2
  exit 2
fi
chain=$1 data=$2 out=$3
export REPO=$repo SEEDS=${SEEDS:-0}
read -ra seeds <<<"$SEEDS"

tasks=$(LIST=1 bash "$chain" "$data" "$out/seed-${seeds[0]}" "${@:4}") # this also fetches missing data
mkdir -p "$out/logs"
after=()
while read -r count stage; do
  stage_flags=SBATCH_FLAGS_$stage
  # shellcheck disable=SC2086
  job=$(STAGE=$stage sbatch --parsable --export ALL --job-name "$stage" --array "0-$((count * ${#seeds[@]} - 1))" \
    --output "$out/logs/$stage-%A-%a.out" "${after[@]}" ${SBATCH_FLAGS:-} ${!stage_flags:-} \
    "$repo/slurm/job.sh" "$chain" "$data" "$out/seed-{seed}" "${@:4}")
  job=${job%;*} # drop the cluster's name
  echo "$job $stage: $count x ${#seeds[@]} jobs"
  after=(--dependency "afterok:$job" --kill-on-invalid-dep yes)
done < <(cut -d ' ' -f 1 <<<"$tasks" | uniq -c)
