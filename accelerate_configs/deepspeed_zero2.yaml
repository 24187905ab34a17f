# ZeRO-2: optimizer states and gradients are sharded. For more than two GPUs, pass --num_processes.
distributed_type: DEEPSPEED
num_processes: 2
deepspeed_config:
  zero_stage: 2
  deepspeed_multinode_launcher: standard  # a launcher on each machine, and no ssh
