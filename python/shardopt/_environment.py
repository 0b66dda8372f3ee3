"""Sets the variables that PyTorch, Gloo and NCCL would otherwise need from the user."""

import contextlib
import fcntl
import os
import re
import socket
import sys

from shardopt._native import UsageError

# The rank, the size, and the rank and the size on its machine. mpirun may run inside a Slurm step.
_LAUNCHERS = (
    [f"OMPI_COMM_WORLD_{each}" for each in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")],
    ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"],
    ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", ""],
)
#: With it, NCCL starts the kernels of all communicators in the order of their calls. Without it,
#: ours and the script's could start in different orders on two GPUs, and wait for each other.
NCCL_ORDER = "NCCL_LAUNCH_ORDER_IMPLICIT"
_SIOCGIFADDR = 0x8915


def order_nccl() -> bool:
    """False if it is too late. NCCL reads the variable only once."""
    dist = sys.modules.get("torch.distributed")
    if NCCL_ORDER not in os.environ and dist and dist.is_available() and dist.is_initialized():
        from shardopt._torch_private import has_used_nccl

        if has_used_nccl():
            return False
    os.environ.setdefault(NCCL_ORDER, "1")
    return True


def follow_launcher() -> None:
    """It must come before accelerate reads them, or each rank would be a job of its own."""
    for names in _LAUNCHERS:
        if "WORLD_SIZE" not in os.environ and int(os.environ.get(names[1], 1)) > 1:
            _act_as_torchrun(*names)
    if "GLOO_SOCKET_IFNAME" not in os.environ and (interface := _interface_to_others()):
        os.environ["GLOO_SOCKET_IFNAME"] = interface


def _act_as_torchrun(rank: str, size: str, local_rank: str, local_size: str) -> None:
    given = os.environ
    is_step = (given.get("SLURM_PROCID"), given.get("SLURM_STEP_NUM_TASKS")) == (
        given[rank],
        given[size],
    )
    is_spread = given.get(local_size, given[size]) != given[size] or (
        is_step and int(given.get("SLURM_STEP_NUM_NODES", 1)) > 1
    )
    if "MASTER_ADDR" not in given:
        nodes = given.get("SLURM_STEP_NODELIST") if is_step else None
        if is_spread and nodes is None:
            raise UsageError(
                "the job spans several machines, but MASTER_ADDR is not set. Set it to the name "
                "of rank 0's machine on all ranks, as in `mpirun -x MASTER_ADDR=node1`"
            )
        given["MASTER_ADDR"] = _first_node(nodes) if is_spread and nodes else "127.0.0.1"
        if is_step:  # Jobs and steps may share a machine.
            number = 101 * int(given.get("SLURM_JOB_ID", 0)) + int(given.get("SLURM_STEP_ID", 0))
            given.setdefault("MASTER_PORT", str(20000 + number % 9973))
    given.setdefault("MASTER_PORT", "29500")
    given.update(RANK=given[rank], WORLD_SIZE=given[size])
    # `srun --mpi=pmi2` sets only the first two of PMI's.
    given.setdefault("LOCAL_RANK", given.get(local_rank, given.get("SLURM_LOCALID", "0")))


def _first_node(nodes: str) -> str:
    """Of a list such as "gpu[07-09,12],big1"."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]


def _interface_to_others() -> str | None:
    """Gloo would listen where this machine's name points, which is often loopback."""
    master, size = os.environ.get("MASTER_ADDR"), os.environ.get("WORLD_SIZE", "1")
    if master is None or size == "1" or os.environ.get("LOCAL_WORLD_SIZE") == size:
        return None
    if master in ("localhost", "127.0.0.1") and "LOCAL_WORLD_SIZE" not in os.environ:
        return None
    try:
        own = _address_towards(master)
    except OSError as error:
        raise UsageError(
            f"MASTER_ADDR is '{master}', which this rank cannot reach: {error}"
        ) from None
    interfaces = _interfaces()
    if own.startswith("127."):  # This is rank 0's machine.
        if len(interfaces) == 1:
            return interfaces.popitem()[1]
        with contextlib.suppress(OSError):
            own = _address_towards("192.0.2.1")  # No machine has it, so the default route serves.
    return interfaces.get(own)


def _address_towards(host: str) -> str:
    """It only asks the routing table, and sends nothing."""
    found = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)
    family, kind, _, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return str(probe.getsockname()[0])


def _interfaces() -> dict[str, str]:
    """Their names by their IPv4 addresses, but for loopback."""
    found = {}
    with socket.socket() as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):  # It has no address.
                reply = fcntl.ioctl(probe, _SIOCGIFADDR, name.encode().ljust(40, b"\0"))
                found[socket.inet_ntoa(reply[20:24])] = name
    return {address: name for address, name in found.items() if not address.startswith("127.")}
