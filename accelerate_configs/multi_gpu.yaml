# DDP on the GPUs of one machine. For more than two, pass --num_processes.
distributed_type: MULTI_GPU
num_processes: 2
