# NVIDIA H100 SXM5, 80 GB. Rates are dense peaks, without sparsity.
# [1] NVIDIA's figures, as tabulated at https://glennklockwood.com/garden/processors/h100
name: h100
device: cuda
compute_capability: 9.0
devices_per_node: 8  # an HGX board
memory_gib: 79.6  # nvidia-smi reports 81,559 MiB
bf16_tflops: 989.4  # [1]
fp32_tflops: 66.9  # [1], without TF32
matmul_share: 0.795  # its best shape, in https://github.com/stas00/ml-engineering, compute/accelerator
attention_share: 0.35  # FlashAttention-2 on an H100 (arXiv:2407.08608)
sustained_share: 0.62  # fitted to published runs, by benchmarks/planning/published.py
op_us: 10  # assumed: a call from Python
memory_gb_per_s: 3350  # [1]
link_gb_per_s: 450  # [1]: NVLink, 900 GB/s both ways together
host_gb_per_s: 50  # assumed: PCIe 5.0 x16 at four fifths of its rate
network_gb_per_s: 50  # assumed: one 400 Gb/s adapter for each GPU; set your cluster's
link_share: 0.8  # fitted to published runs, by benchmarks/planning/published.py
latency_us: 32  # NCCL's model in src/graph/tuning.cc: 8.4 + 7 x 3.4 for a ring of 8 over NVLink
