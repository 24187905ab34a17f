# DDP on two machines with eight GPUs each. On each, pass --machine_rank and the first one's --main_process_ip.
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 16  # over all machines
main_process_port: 29500
