# Two connected CPU processes. Accelerate's MULTI_CPU starts only one without MPI, so this
# takes the launcher for GPUs and hides them all.
distributed_type: MULTI_GPU
gpu_ids: "-1,-1"
num_processes: 2
