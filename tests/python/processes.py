"""Runs a test file's `work(rank, size)` in real processes, which talk over gloo on loopback."""

import datetime
import os
import subprocess
import sys

import torch
import torch.distributed.nn  # If imported later, it keeps the group alive, and PyTorch 2.10 can abort at exit.
from torch import distributed


def environment():
    return os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": os.pathsep.join(sys.path)}


def launch(file, size, folder):
    """The file must call `serve` when it is run as a script."""
    commands = [[sys.executable, file, str(rank), str(size), str(folder / "meeting")] for rank in range(size)]
    processes = [subprocess.Popen(command, env=environment()) for command in commands]
    try:
        assert [process.wait(300) for process in processes] == [0] * size
    finally:
        for process in processes:
            process.kill()


def serve(work):
    rank, size, meeting = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{meeting}", datetime.timedelta(seconds=240), size, rank)
    work(rank, size)
    distributed.barrier()
    distributed.destroy_process_group()
