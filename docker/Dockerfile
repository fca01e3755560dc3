# From the root of the checkout:
#   docker build -f docker/Dockerfile --target cuda -t hyperlaunch:0.3.0-cuda .
#   docker build -f docker/Dockerfile --target cpu -t hyperlaunch:0.3.0-cpu .

FROM python:3.12-slim-bookworm AS base
# Inductor and Triton compile while a run starts.
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
# Compose files may run as any user id, so these folders are open to all, and USER spares torch a look-up.
RUN useradd --create-home --uid 1000 trainer && install -d -m 1777 /runs /cache
ENV PIP_NO_CACHE_DIR=1 \
    USER=trainer \
    HYPERLAUNCH_CACHE=/cache/hyperlaunch \
    HF_HOME=/cache/huggingface \
    TRITON_HOME=/cache
# Where to take torch from, if not from pip's usual index. PyTorch's index of CPU builds saves several GB.
ARG TORCH_INDEX=""
COPY constraints.txt /tmp/constraints.txt
RUN pip install -c /tmp/constraints.txt ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch
RUN --mount=target=/source,rw \
    pip install -c /tmp/constraints.txt \
    "/source[parquet,zstd,pictures,datasets,math,server,s3,gcs,azure,tensorboard,wandb,mlflow]"
WORKDIR /home/trainer
CMD ["hyperlaunch", "doctor"]

FROM base AS cpu
ENV CUDA_VISIBLE_DEVICES=""
USER trainer

# torch's wheels bring CUDA and NCCL, and the container runtime brings the driver. NCCL finds InfiniBand and
# RoCE through libibverbs.
FROM base AS cuda
RUN apt-get update && apt-get install -y --no-install-recommends libibverbs1 ibverbs-providers \
    && rm -rf /var/lib/apt/lists/*
RUN --mount=target=/source,rw pip install -c /tmp/constraints.txt "/source[fla]"
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER trainer
