# One GPU node. Give every host the same command:
#   ENDPOINT=10.0.0.1 NNODES=2 RUNS=/shared/runs docker compose -f docker/compose.gpu.yaml up --build
# ENDPOINT is the address of one of the hosts. RUNS is a folder that all of them share, and that user 1000
# (or RUN_AS) may write. With nothing set, this trains on one host, into a Docker volume.
name: hyperlaunch-gpu

services:
  node:
    build: {context: .., dockerfile: docker/Dockerfile, target: cuda}
    init: true
    user: ${RUN_AS:-1000:1000}
    command: >-
      hyperlaunch train +recipe=${RECIPE:-llama8b} run.dir=/runs/${RECIPE:-llama8b} launch.device=cuda
      launch.nnodes=${NNODES:-1} launch.rdzv_endpoint=${ENDPOINT:-null} ${OVERRIDES:-}
    environment:  # Each takes the caller's value, if there is one. Add any other that you need.
      HYPERLAUNCH_SECRET:
      HYPERLAUNCH_CACHE_GIB:
      HF_TOKEN:
      HF_ENDPOINT:
      HF_HUB_OFFLINE:
      WANDB_API_KEY:
      WANDB_BASE_URL:
      WANDB_ENTITY:
      WANDB_MODE:
      MLFLOW_TRACKING_URI:
      MLFLOW_TRACKING_USERNAME:
      MLFLOW_TRACKING_PASSWORD:
      MLFLOW_TRACKING_TOKEN:
      NCCL_DEBUG:
      NCCL_IB_DISABLE:
      NCCL_IB_GID_INDEX:
      NCCL_IB_HCA:
      NCCL_P2P_DISABLE:
      NCCL_SOCKET_IFNAME:
      GLOO_SOCKET_IFNAME:
    volumes:
      - ${RUNS:-runs}:/runs
      - cache:/cache
    network_mode: host
    shm_size: 16gb  # Docker's 64 MiB break NCCL.
    stop_grace_period: 5m  # One step and one save.
    ulimits:
      memlock: -1
    # For InfiniBand or RoCE, add:  devices: [/dev/infiniband]
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}

volumes:
  runs:
  cache:
