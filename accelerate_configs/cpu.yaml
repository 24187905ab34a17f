# One process on the CPU, even where there is a GPU.
distributed_type: "NO"
use_cpu: true
