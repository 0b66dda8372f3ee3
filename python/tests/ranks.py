"""Runs a function on several processes, which fork from one that has imported the libraries."""

import contextlib
import ctypes
import multiprocessing
import os
import pickle
import secrets
import signal
import socket
import tempfile
import traceback
from pathlib import Path

import pytest
import torch

DEVICE = os.environ.get("SHARDOPT_TEST_DEVICE", "cpu")
cpu_only = pytest.mark.skipif(DEVICE != "cpu", reason="it is about CPU ranks")
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["preload"])
#: It lies outside the environment, since a user need not have it.
DEEPSPEED = str(Path(__file__).parents[2] / "build/deepspeed")


def free_port():
    """It lies below those that the kernel hands out, so no connection takes it meanwhile."""
    while True:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", 10000 + secrets.randbelow(20000)))
            return probe.getsockname()[1]


def anonymous_bytes():
    """What this process has in use. A page that several ranks map counts once among them."""
    ctypes.CDLL(None).malloc_trim(0)  # glibc keeps a varying share of what autograd has freed.
    with open("/proc/self/smaps_rollup") as file:
        lines = [line for line in file if line.startswith(("Pss_Anon", "Pss_Shmem"))]
    return sum(1024 * int(line.split()[1]) for line in lines)


def _rank_main(function, arguments, rank, variables, folder):
    os.environ.update(variables, RANK=str(rank), LOCAL_RANK=str(rank))
    if DEVICE == "cuda":  # NCCL lets ranks share a GPU only if it takes them for different hosts.
        host, local_rank = divmod(rank, torch.cuda.device_count())
        os.environ.update(NCCL_HOSTID=str(host), LOCAL_RANK=str(local_rank))
    torch.set_num_threads(1)
    # A shell's background job starts with Ctrl-C ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        outcome = function(rank, *arguments)
    except BaseException as error:
        error.add_note(traceback.format_exc())
        Path(folder, str(rank)).write_bytes(pickle.dumps(error))
        raise
    Path(folder, str(rank)).write_bytes(pickle.dumps(outcome))


def outcomes(count, function, *arguments, variables=None, context=_context):
    """What `function(rank, *arguments)` returned or raised on each rank. None for one that died."""
    variables = {
        "WORLD_SIZE": str(count),
        "LOCAL_WORLD_SIZE": str(count),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "GLOO_SOCKET_IFNAME": "lo",
    } | (variables or {})
    with tempfile.TemporaryDirectory() as folder:
        processes = [
            context.Process(target=_rank_main, args=(function, arguments, rank, variables, folder))
            for rank in range(count)
        ]
        try:
            for process in processes:
                process.start()
            for rank, process in enumerate(processes):
                process.join(180)
                assert not process.is_alive(), f"rank {rank} hangs"
        finally:
            for process in processes:
                process.kill()
        paths = [Path(folder, str(rank)) for rank in range(count)]
        return [pickle.loads(path.read_bytes()) if path.exists() else None for path in paths]


def run(count, function, *arguments, **options):
    """What each rank returned. None may raise or die."""
    results = outcomes(count, _boxed, function, *arguments, **options)
    errors = [each for each in results if isinstance(each, BaseException)]
    for error in sorted(errors, key=lambda each: type(each).__name__ == "GroupError"):
        raise error
    assert None not in results, "a rank died"
    return [each[0] for each in results]


def _boxed(rank, function, *arguments):
    return [function(rank, *arguments)]
