#!/usr/bin/env bash
# Any script or chain as a Slurm job, which resumes when it is pre-empted or runs out of time.
#
#   sbatch --nodes 2 --gpus-per-node 8 --cpus-per-task 32 slurm/job.sh train_qa.py --domain squad newsqa nat_questions
#   SEEDS="0 1 2" sbatch --array 0-2 --gpus-per-node 1 slurm/job.sh adapt.py --seed {seed} --run_dir runs/{seed}
#
# From the environment:
#   REPO                the checkout (the folder from which the job is submitted)
#   CONFIG              an Accelerate config (accelerate_configs/multi_node.yaml, or none for one process)
#   PROCESSES_PER_NODE  (the node's GPUs, else 1)
#   MASTER_ADDR, MASTER_PORT    where the processes meet (the first node, and a port made of the job's id)
#   SEEDS               in an array, element i takes seed i mod n, for {seed} in the flags, and task i / n of a STAGE
#SBATCH --job-name=qa-adapt
#SBATCH --ntasks-per-node=1
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120
set -euo pipefail
: "${SLURM_JOB_ID:?submit this script with sbatch}" "${1:?usage: sbatch slurm/job.sh SCRIPT [FLAGS]}"
source "${REPO:-$SLURM_SUBMIT_DIR}/scripts/env.sh" # not relative to $0: Slurm runs a copy of this file
max_requeues=20 # at the time limit, so that a job that makes no progress is not requeued for ever

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export MASTER_ADDR=${MASTER_ADDR:-$(sinfo --noheader --nodes "$first_node" --format %o | sed -n 1p)}
export MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
export HF_HUB_OFFLINE=${HF_HUB_OFFLINE:-1} # without internet, each look-up would wait for its timeout
export PYTHONUNBUFFERED=1

launch_on_nodes() {
  local processes=$((SLURM_JOB_NUM_NODES * ${PROCESSES_PER_NODE:-${SLURM_GPUS_ON_NODE:-1}}))
  local srun=(srun --ntasks-per-node 1 --cpu-bind none --kill-on-bad-exit)
  if [ $processes = 1 ] && [ -z "${CONFIG:-}" ]; then
    "${srun[@]}" "$python" "$@"
  else
    # $SLURM_NODEID must be expanded on each node. The pipe to `cat` keeps the step alive until the trainers exit:
    # a second SIGTERM ends the launcher at once, and Slurm would then kill them while they save.
    # shellcheck disable=SC2016
    local on_node='trap : TERM
      "$0" -m accelerate.commands.launch --quiet --machine_rank "$SLURM_NODEID" "$@" | (trap "" TERM && cat)'
    "${srun[@]}" bash -o pipefail -c "$on_node" "$python" \
      --config_file "${CONFIG:-$repo/accelerate_configs/multi_node.yaml}" --num_processes $processes \
      --num_machines "$SLURM_JOB_NUM_NODES" --main_process_ip "$MASTER_ADDR" --main_process_port "$MASTER_PORT" "$@"
  fi
}
export -f launch_on_nodes

if [ "${SEEDS:-}" ] && [ "${SLURM_ARRAY_TASK_ID:-}" ]; then
  read -ra seeds <<<"$SEEDS"
  export SEED=${seeds[SLURM_ARRAY_TASK_ID % ${#seeds[@]}]}
  [ -z "${STAGE:-}" ] || export TASK=$((SLURM_ARRAY_TASK_ID / ${#seeds[@]}))
  set -- "${@//\{seed\}/$SEED}"
fi

# Save and requeue before the time limit. On pre-emption, Slurm itself sends SIGTERM and requeues.
requeue() {
  trap '' USR1
  local job=$SLURM_JOB_ID # in an array, add the index: one element's id also names the whole array
  [ -z "${SLURM_ARRAY_JOB_ID:-}" ] || job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
  scancel --signal TERM "$job" || true # reaches the trainers, not this shell
  for _ in {1..90}; do
    [ "$(jobs -r)" ] || break
    sleep 1
  done
  [ "${SLURM_RESTART_COUNT:-0}" -ge $max_requeues ] || scontrol requeue "$job"
  exit 75
}
trap requeue USR1

# In the background, or the shell would delay the trap until the command has ended.
if [[ $1 == *.sh ]]; then LAUNCH=launch_on_nodes bash "$@" & else launch_on_nodes "$@" & fi
wait $!
