# One process on the first visible GPU.
distributed_type: "NO"
