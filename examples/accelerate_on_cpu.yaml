# Two CPU ranks with no MPI. accelerate starts them as it would for GPUs, and ACCELERATE_USE_CPU keeps them off those.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_processes: 2
