"""The cards that the stand-in plays, under their names in `hardware=`."""

from typing import NamedTuple


class Card(NamedTuple):
    name: str
    capability: int  # 89 is 8.9
    multiprocessors: int
    threads: int  # on one multiprocessor
    shared_kib: int  # the most shared memory that one block can ask for
    mib: int  # about what CUDA reports, which is a little less than nvidia-smi does


CARDS = {
    "t4": Card("Tesla T4", 75, 40, 1024, 64, 15_000),
    "a100": Card("NVIDIA A100-SXM4-80GB", 80, 108, 2048, 163, 81_000),
    "rtx4090": Card("NVIDIA GeForce RTX 4090", 89, 128, 1536, 99, 24_200),
    "l4": Card("NVIDIA L4", 89, 58, 1536, 99, 22_600),
    "h100": Card("NVIDIA H100 80GB HBM3", 90, 132, 2048, 227, 81_000),
    "h200": Card("NVIDIA H200", 90, 132, 2048, 227, 143_100),
    "b200": Card("NVIDIA B200", 100, 148, 2048, 227, 182_600),
    "rtx5090": Card("NVIDIA GeForce RTX 5090", 120, 170, 1536, 99, 32_100),
}
