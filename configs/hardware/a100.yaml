# NVIDIA A100 SXM4, 80 GB. Rates are dense peaks, without sparsity.
# [1] NVIDIA's data sheet, as tabulated at https://glennklockwood.com/garden/processors/A100
name: a100
device: cuda
compute_capability: 8.0
devices_per_node: 8  # an HGX board
memory_gib: 80.0  # nvidia-smi reports 81,920 MiB
bf16_tflops: 312  # [1]
fp32_tflops: 19.5  # [1], without TF32
matmul_share: 0.869  # its best shape, in https://github.com/stas00/ml-engineering, compute/accelerator
attention_share: 0.6  # FlashAttention-2 reaches 50 to 73% (arXiv:2307.08691)
sustained_share: 0.78  # fitted to published runs, by benchmarks/planning/published.py
op_us: 10  # assumed: a call from Python
memory_gb_per_s: 2039  # [1]
link_gb_per_s: 300  # [1]: NVLink, 300 GB/s each way
host_gb_per_s: 25  # assumed: PCIe 4.0 x16 at four fifths of its rate
network_gb_per_s: 25  # assumed: one 200 Gb/s adapter for each GPU; set your cluster's
link_share: 0.8  # assumed: the H100's, since the A100's published runs hardly depend on it
latency_us: 32  # NCCL's model in src/graph/tuning.cc: 8.4 + 7 x 3.4 for a ring of 8 over NVLink
