#!/usr/bin/env bash
# Every row of the second report's table. docs/reproducing.md has the settings, scripts/chain.sh the variables.
#
#   bash scripts/reproduce_blended.sh data runs/blended                 # the report's settings, for a GPU
#   bash scripts/reproduce_blended.sh data runs/blended-cpu --reduced   # for a CPU
source "$(dirname "$0")/chain.sh"

if [ "$reduced" ]; then
  epochs=1 few_shot_epochs=3 subset=(--max_train_samples 100 --max_eval_samples 50)
else
  epochs=2 few_shot_epochs=2 subset=("${in_domain_size[@]}")
fi
in_domain_job=(--model_name_or_path "$start" --data_dir "$data" --loss window --max_train_windows "$in_domain_windows"
  --freeze_layers "$in_domain_frozen_layers")

# train_experts SYSTEM trains an expert on each in-domain set, and the generalist on all.
train_experts() {
  local job=("${in_domain_job[@]}" "${in_domain_size[@]}" --num_train_epochs "$epochs")
  train "$1/generalist" train_qa.py --role generalist "${job[@]}" --domain "${in_domain[@]}"
  for domain in "${in_domain[@]}"; do
    train "$1/experts/$domain" train_qa.py --role expert "${job[@]}" --domain "$domain"
  done
}

# Sets $model_flags to the flags that name a system's models.
models_of() {
  model_flags=(--generalist "$models/$1/generalist" --experts)
  for domain in "${in_domain[@]}"; do model_flags+=("$domain=$models/$1/experts/$domain"); done
}

# The flags of the grid's best run by in-domain dev F1, once the whole grid has run.
best_of_grid() {
  "$python" - "${grid[@]}" <<'PYTHON'
import json, pathlib, sys
runs = [pathlib.Path(folder) for folder in sys.argv[1:]]
if all((run / "config.json").exists() for run in runs):
    best = max(runs, key=lambda run: json.loads((run / "all_results.json").read_text())["f1"])
    settings = json.loads((best / "run.json").read_text())
    print("--learning_rate", settings["learning_rate"], "--total_train_batch_size", settings["batch"])
PYTHON
}

stage experts
train_experts default
grid=()
for rate in 2e-5 3e-5 4e-5; do
  for batch in 8 12 16; do
    grid+=("$models/grid/$rate-$batch")
    grid_flags="--learning_rate $rate --total_train_batch_size $batch" train "grid/$rate-$batch" train_qa.py \
      --role generalist "${in_domain_job[@]}" "${subset[@]}" --domain "${in_domain[@]}" --num_train_epochs 1
  done
done

stage tuned_experts
best=$(best_of_grid)
if [ -z "$best${LIST:-}" ] && [ "${STAGE:-}" = tuned_experts ]; then
  echo "error: the grid has not finished: run the stage 'experts' first" >&2
  exit 1
fi
grid_flags=$best train_experts tuned

# The report gives no rate for its MLP, and one with random weights hardly learns at 3e-5.
mlp=(--gate_type mlp --data_dir "$data" --learning_rate 3e-4)
stage pretrain_gates
for system in default tuned; do
  models_of "$system"
  train "$system/pretrained_gate" train_gate.py "${mlp[@]}" "${model_flags[@]}" --domain "${in_domain[@]}" \
    "${subset[@]}" --num_train_epochs 2
done

stage tune_gates
for system in default tuned; do
  models_of "$system"
  train "$system/gate" train_gate.py "${mlp[@]}" "${model_flags[@]}" --domain "${few_shot[@]}" \
    --model_name_or_path "$models/$system/pretrained_gate" --num_train_epochs "$few_shot_epochs"
done

rows() {
  score "$1" untuned --generalist "$squad_model"
  score "$1" single --generalist "$models/default/generalist"
  models_of default
  score "$1" equal_weights "${model_flags[@]}" --routing uniform
  score "$1" mlp "${model_flags[@]}" --routing mlp --gate "$models/default/gate"
  models_of tuned
  score "$1" mlp_tuned "${model_flags[@]}" --routing mlp --gate "$models/tuned/gate"
}
score_rows rows
write_report
