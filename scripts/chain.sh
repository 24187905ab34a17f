# Shared by the reproduction scripts: their arguments, the reports' recipe, and skipping tasks that are up to date.
#
# Such a script, or chain, is a series of stages. The tasks of one stage are independent. Environment variables:
#   SEED            the seed of every task (0)
#   MODEL           the model to start from instead of DistilBERT: a bare encoder or, with --reduced, a QA model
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
models=$out/models only_domain= grid_flags=
few_shot=(duorc race relation_extraction)
in_domain=(squad newsqa nat_questions)
bare_model=distilbert/distilbert-base-uncased
squad_model=distilbert/distilbert-base-uncased-distilled-squad
if [ "$reduced" ]; then
  squad_model=${MODEL:-$squad_model}
  start=$squad_model
  in_domain_size=(--max_train_samples 1000 --max_eval_samples 50)
  in_domain_windows=2
else
  start=${MODEL:-$bare_model}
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

# The reports' recipe. It is spelled out so that a change in the project's defaults cannot change a reproduction.
recipe=(--learning_rate 3e-5 --total_train_batch_size 16 --warmup_ratio 0.1 --lr_scheduler_type linear
  --weight_decay 0.01 --max_grad_norm 1 --trained_share 1)
[[ " ${train_flags[*]} " == *" --keep_last_epoch "* ]] || recipe+=(--keep_best_epoch)
# A model that can already answer keeps two thirds of its layers frozen. A bare encoder trains whole.
if [ "${MODEL:-}" ]; then
  frozen_layers=$(PYTHONPATH=$repo "$python" -c 'import sys
from transformers import AutoConfig
from qa_utils.cli import run
run(lambda: print(AutoConfig.from_pretrained(sys.argv[1]).num_hidden_layers * 2 // 3))' "$MODEL")
else
  frozen_layers=4
  recipe+=(--max_seq_length 384 --doc_stride 128)
fi
if [ "$reduced" ]; then in_domain_frozen_layers=$frozen_layers; else in_domain_frozen_layers=0; fi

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

# A checksum of a command, and of every file and folder that it names. In the data folder, only the files that the
# command reads count: those of its domains, in its --split or else in train and dev.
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
  inputs=$(fingerprint "run $script" "$@") # the bare name would count as a file, but only inside the checkout
  if [ -f "$stamp" ] && [ "$(head -n 1 "$stamp")" = "$inputs $(fingerprint "$out/$name")" ]; then
    echo "== $name is up to date"
    return
  fi
  echo "== $name"
  [ -z "$(compgen -G "$out/$name/in_progress/step-*")" ] || began= # resumed, so the total time is unknown
  [ "$script" != augment.py ] || destination=--output_file
  "${launch[@]}" "$repo/$script" "$@" "$destination" "$out/$name"
  outputs=$(fingerprint "$out/$name") took="$((SECONDS - began)) seconds"
  [ "$began" ] || took="not timed"
  # If the trainer found its model up to date, keep the time of the run that made it.
  if [ -f "$stamp" ] && [[ $(head -n 1 "$stamp") == *" $outputs" ]]; then
    took=$(tail -n 1 "$stamp")
  elif [[ $name == models/* && -z $(data_file test "${few_shot[0]}") ]]; then
    rm -rf "$out/results/test" # these scores are the old model's, and without test files they cannot be redone
  fi
  mkdir -p "$(dirname "$stamp")"
  echo "$setting" >"$out/stamps/setting"
  printf '%s\n' "$inputs $outputs" "$took" >"$stamp"
}

# train NAME SCRIPT FLAGS... trains with the recipe. Later flags win, so a grid search's $grid_flags come last.
train() {
  # shellcheck disable=SC2086
  task "models/$1" "$2" "${recipe[@]}" --freeze_layers "$frozen_layers" --seed "$seed" --overwrite_output_dir \
    "${@:3}" "${train_flags[@]}" $grid_flags
}

# score SPLIT ROW FLAGS... answers the few-shot domains, or $only_domain, without shortcuts and in up to 30 tokens.
score() {
  task "results/$1/$2" run_moe.py --data_dir "$data" --domain "${only_domain:-${few_shot[@]}}" --split "$1" \
    --exact --max_answer_length 30 --trunk_cache_gb 8 "${@:3}"
}

# score_rows FUNCTION calls `FUNCTION dev`, and last of all `FUNCTION test` if there are test files.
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
