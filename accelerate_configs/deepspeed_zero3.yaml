# ZeRO-3: optimizer states, gradients and trained weights are sharded. For more than two GPUs, pass --num_processes.
distributed_type: DEEPSPEED
num_processes: 2
deepspeed_config:
  zero_stage: 3
  zero3_init_flag: false  # the frozen layers and the evaluation need whole models
  deepspeed_multinode_launcher: standard  # a launcher on each machine, and no ssh
