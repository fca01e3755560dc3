"""What a device and its links can do. The defaults describe one core of a server CPU."""

import math
import re
from dataclasses import dataclass, replace

from hyperlaunch.config.places import group_files
from hyperlaunch.config.schema.keys import Section, key
from hyperlaunch.config.yaml_file import read_yaml

# The names that CUDA gives the cards. Their PCIe, NVL and laptop twins have other figures, and stay unknown.
_DEVICE_NAMES = {
    "a100": r"A100-SXM4-80GB",
    "h100": r"H100 80GB HBM3|H100[ -]SXM5?([ -]80GB)?",
    "h200": r"H200",
    "b200": r"B200",
    "t4": r"(Tesla )?T4",
    "l4": r"L4",
    "rtx4090": r"GeForce RTX 4090",
    "rtx5090": r"GeForce RTX 5090",
}
# What a card can do, and the compute capabilities from and below which NVIDIA's cards can.
FEATURES = {
    "bf16": (8.0, math.inf),
    "fp8": (8.9, math.inf),
    "flash_attention": (8.0, math.inf),
    "cudnn_attention": (9.0, 11.0),
    "grouped_matmul": (9.0, 11.0),
    "fla": (8.0, math.inf),  # the kernels of flash-linear-attention, which must be installed too
}
# From these capabilities up, the shared memory that one block of a kernel can have.
_SHARED_KIB = {12.0: 99, 9.0: 227, 8.6: 99, 8.0: 163, 0.0: 64}


@dataclass(frozen=True)
class Hardware(Section):
    prefix = "hardware"
    name: str = key("cpu", "The name in reports.")
    device: str = key("cpu", "The kind of device.", choices=("cpu", "cuda"))
    compute_capability: float = key(
        9.0, "An NVIDIA card's generation: 8.0 for an A100, 9.0 for an H100.", minimum=0
    )
    features: tuple[str, ...] | None = key(
        None,
        "What the GPU can do, which decides its kernels. null: what NVIDIA's cards of that compute "
        "capability can, with the extra `fla` installed. A real card is always asked.",
        choices=tuple(FEATURES),
    )
    shared_memory_kib: int | None = key(
        None, "What one block of a GPU's kernel can have. null: by compute capability, likewise.", minimum=1
    )
    devices_per_node: int = key(2, "Ranks on one machine.", minimum=1)
    memory_gib: float = key(8.0, "Memory for each rank.", above=0, maximum=2**20)
    context_gib: float = key(
        0.75, "On a GPU, the memory that the CUDA context takes.", minimum=0, maximum=2**20
    )
    communicator_gib: float = key(
        1.2, "On a GPU, the memory that each NCCL communicator's buffers take.", minimum=0, maximum=2**20
    )
    bf16_tflops: float = key(0.02, "Peak dense matmul rate in bf16 and fp16.", above=0)
    fp32_tflops: float = key(0.07, "Peak dense matmul rate in fp32.", above=0)
    matmul_share: float = key(
        1.0, "The share of the peak rate that a matmul of the best shape reaches.", above=0
    )
    attention_share: float = key(0.5, "The share of the peak rate that attention reaches.", above=0)
    sustained_share: float = key(
        1.0, "The share of those two rates that is left in a whole training step.", above=0
    )
    op_us: float = key(10.0, "The fixed cost of starting an op.", minimum=0)
    memory_gb_per_s: float = key(10.0, "Memory bandwidth.", above=0)
    link_gb_per_s: float = key(4.0, "What a rank can send inside a node, one way.", above=0)
    network_gb_per_s: float = key(1.0, "What a rank can send between nodes, one way.", above=0)
    link_share: float = key(1.0, "The share of those two rates that collectives reach.", above=0)
    host_gb_per_s: float = key(10.0, "What a rank can copy to the host's memory, or from it.", above=0)
    host_memory_gib: float | None = key(
        None,
        "A node's memory, for the keys of offload. null: this machine's, or in a plan unlimited.",
        above=0,
    )
    latency_us: float = key(100.0, "The fixed cost of a collective.", minimum=0)

    @property
    def shared_bytes(self) -> int:
        usual = next(kib for first, kib in _SHARED_KIB.items() if self.compute_capability >= first)
        return 1024 * (self.shared_memory_kib or usual)

    def has(self, feature: str) -> bool:
        if self.device != "cuda":
            return False
        if self.features is not None:
            return feature in self.features
        first, limit = FEATURES[feature]
        return first <= self.compute_capability < limit


def known_hardware(device_name: str) -> Hardware | None:
    """The built-in figures of the device that CUDA calls `device_name`, if there are any."""
    for name, pattern in _DEVICE_NAMES.items():
        if re.fullmatch(f"(NVIDIA )?({pattern})", device_name.strip()):
            return _built_in(name)
    return None


def assumed_hardware(kind: str, device_name: str) -> Hardware:
    """What to schedule and time by, where a run names none. A GPU that is not listed counts as an A100."""
    if kind != "cuda":
        return Hardware()
    return known_hardware(device_name) or replace(_built_in("a100"), name=f"{device_name}, timed as a100")


def _built_in(name: str) -> Hardware:
    return Hardware.from_plain(read_yaml(group_files("hardware")[name]))
