"""What runs the graph's collectives: NCCL on GPUs, and shared memory or gloo on CPUs."""
