# NVIDIA T4, 16 GB. It has no bf16, so it trains in fp16. Rates are dense peaks with fp32 sums, as NVIDIA specifies them.
name: t4
device: cuda
compute_capability: 7.5
devices_per_node: 1  # set hardware.devices_per_node for more
memory_gib: 15.0
bf16_tflops: 65  # that of fp16
fp32_tflops: 8.1
matmul_share: 0.6  # assumed
attention_share: 0.3  # assumed: it has no flash attention
sustained_share: 0.78  # assumed: the A100's
op_us: 10  # assumed: a call from Python
memory_gb_per_s: 320
link_gb_per_s: 12.5  # assumed: PCIe 3.0 x16 at four fifths of its rate, since there is no NVLink
host_gb_per_s: 12.5  # the same
network_gb_per_s: 1.25  # assumed: 10 Gb/s Ethernet
latency_us: 50  # assumed
