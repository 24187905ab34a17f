# Sourced by the reproduction scripts: their arguments, and tasks that are skipped when nothing has changed.
#
# A chain is a series of stages, and the tasks of one stage do not depend on each other. From the environment:
#   SEED            the seed of every task (0)
#   MODEL           the model to start from, in the place of the setting's own; with --reduced, a QA model
#   LAUNCH          what starts a script, such as "accelerate launch --config_file ..." (the Python of env.sh)
#   TRAIN_FLAGS, ICL_FLAGS, AUGMENT_FLAGS    more flags for all trainers, for train_icl.py, for augment.py
#   STAGE, TASK     run only this stage, or only its task with this number (from 0)
#   LIST=1          run nothing, but print the stage and the name of each task
set -eo pipefail # not -u, under which the bash of macOS rejects an empty array
source "$(dirname "${BASH_SOURCE[0]}")/env.sh"

if [ $# -lt 2 ] || [ $# -gt 3 ] || [[ $1 == -* || $2 == -* || ${3:---reduced} != --reduced ]]; then
  echo "usage: bash $0 DATA_DIR OUTPUT_DIR [--reduced]" >&2
  exit 2
fi
data=$1 out=$2 reduced=${3:-} seed=${SEED:-0}
models=$out/models only= searched=
few_shot=(duorc race relation_extraction)
in_domain=(squad newsqa nat_questions)
squad_model=distilbert/distilbert-base-uncased-distilled-squad
if [ "$reduced" ]; then
  squad_model=${MODEL:-$squad_model}
  start=$squad_model
  in_domain_size=(--max_train_samples 1000 --max_eval_samples 50)
  in_domain_windows=2
else
  start=${MODEL:-distilbert/distilbert-base-uncased}
  in_domain_size=(--max_train_samples 50000)
  in_domain_windows=100
fi
setting=${reduced:-full}
if [ -s "$out/stamps/setting" ] && [ "$(cat "$out/stamps/setting")" != "$setting" ]; then
  echo "error: $out holds a run with the other setting, whose models would be replaced; choose another folder" >&2
  exit 1
fi
# These variables are quoted as on a command line, so that a value can hold spaces.
eval "launch=(${LAUNCH:-}) train_flags=(${TRAIN_FLAGS:-}) icl_flags=(${ICL_FLAGS:-}) augment_flags=(${AUGMENT_FLAGS:-})"
[ "${LAUNCH:-}" ] || launch=("$python")

# Prints "SPLIT DOMAIN PATH" for each data file. A missing benchmark domain is fetched.
list_data() {
  PYTHONPATH=$repo "$python" - "$data" "${in_domain[*]}" "${few_shot[*]}" <<'PYTHON'
import pathlib, sys
from qa_utils.cli import run
from qa_utils.data.splits import FOLDERS, split_files
folder, in_domain, few_shot = pathlib.Path(sys.argv[1]), *map(str.split, sys.argv[2:])
def main():
    split_files(folder, "train", in_domain + few_shot)
    split_files(folder, "dev", few_shot)
    for split in FOLDERS:
        for domain, path in split_files(folder, split).items():
            print(split, domain, path)
run(main)
PYTHON
}
data_list=$(list_data)

# data_file SPLIT DOMAIN prints a data file's path, or nothing.
data_file() { sed -n "s/^$1 $2 //p" <<<"$data_list"; }

train_files=() dev_files=()
for domain in "${few_shot[@]}"; do
  train_files+=("$(data_file train "$domain")") dev_files+=("$(data_file dev "$domain")")
done

stage() { current_stage=$1 task_number=-1; }

# A checksum of a command, and of every file and folder that it names. Of the data folder, only the files count
# whose domains it names: in its --split, else in train and dev.
fingerprint() {
  local argument split domain file
  for argument in "$@"; do
    echo "$argument"
    [ -e "$argument" ] || argument=${argument#*=}
    if [ "$argument" = "$data" ]; then
      while read -r split domain file; do
        [[ " $* " == *" --split $split "* || (" $* " != *" --split "* && $split != test) ]] || continue
        [[ " $* " != *" $domain "* ]] || cksum "$file"
      done <<<"$data_list"
    elif [ -e "$argument" ]; then
      find -L "$argument" -type f ! -name '.*' -exec cksum {} + | sort
    fi
  done | cksum
}

# task OUTPUT SCRIPT FLAGS... runs a script that writes $out/OUTPUT, unless it already has, from the same inputs.
task() {
  local name=$1 script=$2 stamp=$out/stamps/$1 destination=--output_dir inputs outputs took began=$SECONDS
  shift 2
  task_number=$((task_number + 1))
  [ -z "${LIST:-}" ] || { echo "$current_stage $name"; return; }
  [ "${STAGE:-$current_stage}" = "$current_stage" ] && [ "${TASK:-$task_number}" = "$task_number" ] || return 0
  inputs=$(fingerprint "run $script" "$@") # not the bare name, which is a file in one working directory only
  if [ -f "$stamp" ] && [ "$(head -n 1 "$stamp")" = "$inputs $(fingerprint "$out/$name")" ]; then
    echo "== $name is up to date"
    return
  fi
  echo "== $name"
  [ -z "$(compgen -G "$out/$name/in_progress/step-*")" ] || began= # the earlier attempts were not timed
  [ "$script" != augment.py ] || destination=--output_file
  "${launch[@]}" "$repo/$script" "$@" "$destination" "$out/$name"
  outputs=$(fingerprint "$out/$name") took="$((SECONDS - began)) seconds"
  [ "$began" ] || took="not timed"
  # A trainer skips a model whose own data is unchanged, and the time that it once took still stands.
  if [ -f "$stamp" ] && [[ $(head -n 1 "$stamp") == *" $outputs" ]]; then
    took=$(tail -n 1 "$stamp")
  elif [[ $name == models/* && -z $(data_file test "${few_shot[0]}") ]]; then
    rm -rf "$out/results/test" # scores of the model that was replaced, and no files to score the new one on
  fi
  mkdir -p "$(dirname "$stamp")"
  echo "$setting" >"$out/stamps/setting"
  printf '%s\n' "$inputs $outputs" "$took" >"$stamp"
}

# train NAME SCRIPT FLAGS... Both reports use a rate of 3e-5 and batches of 16 windows. Later flags win,
# so those of a grid search, in $searched, come last.
train() {
  # shellcheck disable=SC2086
  task "models/$1" "$2" --learning_rate 3e-5 --total_train_batch_size 16 --seed "$seed" --overwrite_output_dir \
    "${@:3}" "${train_flags[@]}" $searched
}

# score SPLIT ROW FLAGS... answers the few-shot domains, or $only, with the reports' limit of 30 on an answer's length.
score() {
  task "results/$1/$2" run_moe.py --data_dir "$data" --domain "${only:-${few_shot[@]}}" --split "$1" \
    --max_answer_length 30 --trunk_cache_gb 8 "${@:3}"
}

# score_rows FUNCTION calls FUNCTION dev and then, once nothing is left to select, FUNCTION test if it has files.
score_rows() {
  stage dev
  "$1" dev
  stage test
  for domain in "${few_shot[@]}"; do
    [ "$(data_file test "$domain")" ] || return 0
  done
  "$1" test
}

write_report() {
  [ -z "${LIST:-}" ] || { echo "report report"; return; }
  [ "${STAGE:-report}" != report ] || "$python" "$repo/report.py" --result_dirs "$out" --output_dir "$out"
}
