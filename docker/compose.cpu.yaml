# The tiny recipe on two CPU nodes of one machine:
#   docker compose -f docker/compose.cpu.yaml up --build
# `stop` saves first, and `up` resumes. OVERRIDES="train.steps=500" adds overrides.
name: hyperlaunch-cpu

x-node: &node
  build: {context: .., dockerfile: docker/Dockerfile, target: cpu}
  init: true
  command: >-
    hyperlaunch train +recipe=tiny run.dir=/runs/tiny launch.device=cpu
    launch.nnodes=2 launch.nproc_per_node=1 launch.rdzv_endpoint=node0:29400 ${OVERRIDES:-}
  environment:
    OMP_NUM_THREADS: ${THREADS:-1}  # Otherwise each node takes every core.
    # These take the caller's values, if there are any.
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
  volumes:
    - runs:/runs
    - cache:/cache
  shm_size: 2gb
  stop_grace_period: 2m

services:
  node0: *node
  node1: *node

volumes:
  runs:
  cache:
