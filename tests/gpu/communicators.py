"""Run on each of two ranks that share a card, this measures what a communicator takes of it."""

import torch
import torch.distributed as dist

from hyperlaunch.distributed.device import claim

NUM_COMMUNICATORS = 3


def used_bytes():
    torch.cuda.synchronize()
    dist.barrier()
    free, total = torch.cuda.mem_get_info()
    dist.barrier()
    return total - free


def main():
    x = torch.zeros(2**20, device=claim("cuda", 0))
    dist.init_process_group("gloo")
    before = used_bytes()
    for _ in range(NUM_COMMUNICATORS):
        dist.all_reduce(x, group=dist.new_group(backend="nccl"))
    each = (used_bytes() - before) / (NUM_COMMUNICATORS * dist.get_world_size())
    if dist.get_rank() == 0:
        print(
            f"A communicator over sockets takes {each / 2**30:.2f} GiB on a rank (hardware.communicator_gib)."
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
