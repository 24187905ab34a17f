#!/usr/bin/env bash
# Every row of the first report's Tables 2 to 4. docs/reproducing.md has the settings, scripts/chain.sh the variables.
#
#   bash scripts/reproduce_routed.sh data runs/routed                 # the report's settings, for a GPU
#   bash scripts/reproduce_routed.sh data runs/routed-cpu --reduced   # for a CPU
source "$(dirname "$0")/chain.sh"

if [ "$reduced" ]; then in_domain_epochs=1 epochs=3; else in_domain_epochs=10 epochs=10; fi
in_domain_job=(--model_name_or_path "$start" --data_dir "$data" --domain "${in_domain[@]}" "${in_domain_size[@]}"
  --loss window --max_train_windows "$in_domain_windows" --num_train_epochs "$in_domain_epochs"
  --freeze_layers "$in_domain_frozen_layers")
few_shot_job=(--loss window --max_train_windows 6 --num_train_epochs "$epochs")
prompt=(--readout positions --mlm_head "$bare_model" "${icl_flags[@]}")

# Sets $files to the training files of a variant: the originals, or those of an augmentation method.
files_of() {
  files=("${train_files[@]}")
  [ "$1" = plain ] || for i in "${!few_shot[@]}"; do files[i]=$out/augmented/$1/${few_shot[i]}.jsonl; done
}

stage in_domain
train base train_qa.py --role base "${in_domain_job[@]}"
train icl_base train_icl.py "${in_domain_job[@]}" "${prompt[@]}"

stage augment
for method in swap synonym back_translation; do
  for i in "${!few_shot[@]}"; do
    task "augmented/$method/${few_shot[i]}.jsonl" augment.py --input_file "${train_files[i]}" --method "$method" \
      --seed "$seed" "${augment_flags[@]}"
  done
done

stage few_shot
train gate train_gate.py --model_name_or_path "$models/base" --gate_type classifier --num_train_epochs "$epochs" \
  --threshold 0.95 --data_dir "$data" --domain "${few_shot[@]}"
for variant in plain swap synonym back_translation; do
  files_of "$variant"
  pooled=("${few_shot_job[@]}" --train_file "${files[@]}" --validation_file "${dev_files[@]}")
  train "$variant/generalist" train_qa.py --role generalist --model_name_or_path "$models/base" "${pooled[@]}"
  [ "$variant" != back_translation ] || continue # the report has no other rows with it
  for i in "${!few_shot[@]}"; do
    train "$variant/experts/${few_shot[i]}" train_qa.py --role expert --model_name_or_path "$models/base" \
      "${few_shot_job[@]}" --domain "${few_shot[i]}" --train_file "${files[i]}" --validation_file "${dev_files[i]}"
  done
  [ "$variant" != swap ] || continue # nor an in-context row with this one
  train "$variant/icl" train_icl.py --model_name_or_path "$models/icl_base" "${pooled[@]}" "${prompt[@]}"
done

# mixture SPLIT ROW VARIANT FLAGS... scores a variant's experts behind the gate.
mixture() {
  local experts=()
  for domain in "${few_shot[@]}"; do experts+=("$domain=$models/$3/experts/$domain"); done
  score "$1" "$2" --experts "${experts[@]}" --gate "$models/gate" "${@:4}"
}

rows() {
  local short=(--max_answer_words 9)
  score "$1" untuned --generalist "$squad_model"
  score "$1" baseline --generalist "$models/plain/generalist"
  score "$1" bt --generalist "$models/back_translation/generalist"
  score "$1" rs --generalist "$models/swap/generalist"
  score "$1" sr --generalist "$models/synonym/generalist"
  score "$1" rol --generalist "$models/plain/generalist" "${short[@]}"
  mixture "$1" moe plain --routing top1
  mixture "$1" moe_rol plain --routing top1 "${short[@]}"
  mixture "$1" moe_rs_rol swap --routing top1 "${short[@]}"
  mixture "$1" moe_sr_rol synonym --routing top1 "${short[@]}"
  mixture "$1" moe_generalist_rol plain --routing threshold --generalist "$models/plain/generalist" "${short[@]}"
  score "$1" icl --generalist "$models/plain/icl"
  score "$1" icl_sr --generalist "$models/synonym/icl"
  [ "$1" = dev ] || return 0
  for domain in "${few_shot[@]}"; do # Table 3: each expert on its own domain
    only_domain=$domain score dev "expert_$domain" --generalist "$models/plain/experts/$domain"
    only_domain=$domain score dev "expert_${domain}_rs" --generalist "$models/swap/experts/$domain"
    only_domain=$domain score dev "expert_${domain}_sr" --generalist "$models/synonym/experts/$domain"
    only_domain=$domain score dev "expert_${domain}_rol" --generalist "$models/plain/experts/$domain" "${short[@]}"
  done
}
score_rows rows
write_report
