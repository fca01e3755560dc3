"""Run a function on several real ranks. Each is `python -m tests.ranks FOLDER`."""

import os
import pickle
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path


def on_ranks(size, function, *args, device="cpu", shared_memory=True, timeout_s=600):
    """What `function(world, *args)` returns on each rank. It must be importable, as from a test module."""
    with tempfile.TemporaryDirectory() as name, socket.create_server(("127.0.0.1", 0)) as listener:
        folder = Path(name)
        (folder / "job").write_bytes(pickle.dumps((function, args)))
        command = [sys.executable, "-m", "tests.ranks", name, device, str(listener.fileno())]
        environment = os.environ | {
            "WORLD_SIZE": str(size),
            "LOCAL_WORLD_SIZE": str(size if shared_memory else 1),
            "GLOO_SOCKET_IFNAME": "lo",
            "PYTHONPATH": os.pathsep.join(sys.path),
        }
        processes = []
        try:
            for rank in range(size):
                own = environment | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
                processes.append(subprocess.Popen(command, env=own, pass_fds=[listener.fileno()]))
            _wait(processes, folder, timeout_s)
        finally:
            for process in processes:
                process.kill()
                process.wait()
        return [pickle.loads((folder / str(rank)).read_bytes()) for rank in range(size)]


def _wait(processes, folder, timeout_s):
    """Until all have succeeded. The first error to be written is the cause of the others."""
    deadline = time.monotonic() + timeout_s
    while (codes := [process.poll() for process in processes]) != [0] * len(processes):
        if any(codes):
            errors = sorted(folder.glob("*.error"), key=lambda file: file.stat().st_mtime_ns)
            raise AssertionError(errors[0].read_text() if errors else f"the ranks' exit codes are {codes}")
        assert time.monotonic() < deadline, f"the ranks did not end within {timeout_s} s"
        time.sleep(0.02)


def _be_a_rank(folder, device, listener):
    import torch
    import torch.distributed as dist

    from hyperlaunch.distributed.world import World

    rank, size, port = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), listener.getsockname()[1]
    torch.set_num_threads(1)
    try:
        listening = {"master_listen_fd": listener.detach()} if rank == 0 else {}
        store = dist.TCPStore("127.0.0.1", port, size, rank == 0, **listening)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
        world = World.join(device, 300)
        function, args = pickle.loads((folder / "job").read_bytes())
        (folder / str(rank)).write_bytes(pickle.dumps(function(world, *args)))
        world.gather(None)
    except BaseException:
        (folder / f"{rank}.error").write_text(f"rank {rank}: {traceback.format_exc()}")
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    _be_a_rank(Path(sys.argv[1]), sys.argv[2], socket.socket(fileno=int(sys.argv[3])))
