"""Two machines, as network namespaces with one cable between them, and a Slurm on them."""

import contextlib
import os
import shutil
import subprocess
import time

import pytest
from commands import output_of, start

NAMES = ("node08", "node09")


@contextlib.contextmanager
def two_machines(folder):
    """Gives the words that enter each. As in Debian, a machine's own name means loopback to it."""
    spaces = [f"shardopt-{os.getpid()}-{index}" for index in range(2)]
    if (
        not shutil.which("ip")
        or subprocess.run(["ip", "netns", "add", spaces[0]], check=False).returncode
    ):
        pytest.skip("it needs `ip netns`, and so root")
    try:
        output_of("ip", "netns", "add", spaces[1])
        output_of(
            *f"ip link add wire netns {spaces[0]} type veth peer wire netns {spaces[1]}".split()
        )
        entries = []
        for index, (space, name) in enumerate(zip(spaces, NAMES, strict=True)):
            output_of("ip", "-n", space, "address", "add", f"10.0.0.{index + 1}/24", "dev", "wire")
            for link in ("lo", "wire"):
                output_of("ip", "-n", space, "link", "set", link, "up")
            (hosts := folder / f"hosts-{name}").write_text(
                f"127.0.0.1 localhost\n127.0.1.1 {name}\n10.0.0.{2 - index} {NAMES[1 - index]}\n"
            )
            script = f'hostname {name} && mount --bind {hosts} /etc/hosts && exec "$@"'
            entry = ["ip", "netns", "exec", space, "unshare", "--uts", "--mount"]
            entries.append(["env", "-u", "GLOO_SOCKET_IFNAME", *entry, "sh", "-c", script, "sh"])
        yield entries
    finally:
        for space in spaces:
            subprocess.run(["ip", "netns", "delete", space], check=False)


@contextlib.contextmanager
def slurm(machines, folder):
    """Gives the words of an `srun` with two tasks on each machine."""
    settings = f"""
        ClusterName=test
        SlurmctldHost={NAMES[0]}(10.0.0.1)
        SlurmUser=root
        AuthType=auth/none
        CredType=cred/none
        ProctrackType=proctrack/pgid
        SlurmdParameters=config_overrides
        StateSaveLocation={folder}/state
        SlurmdSpoolDir={folder}/%n
        SlurmctldPidFile={folder}/controller.pid
        SlurmdPidFile={folder}/%n.pid
        NodeName=node[08-09] NodeAddr=10.0.0.[1-2] CPUs=2
        PartitionName=all Nodes=ALL Default=YES
    """
    (folder / "slurm.conf").write_text("".join(f"{x.strip()}\n" for x in settings.splitlines()))
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # That one stays unused.
    for name in NAMES:
        (folder / name).mkdir()
    first, second = ([*each, "env", f"SLURM_CONF={folder}/slurm.conf"] for each in machines)
    daemons = [start(*first, "slurmctld", "-Di"), start(*first, "slurmd", "-D")]
    daemons.append(start(*second, "slurmd", "-D"))
    try:
        deadline = time.monotonic() + 60
        while output_of(*first, "sinfo", "-ho", "%t %D").split() != ["idle", "2"]:
            assert time.monotonic() < deadline, "Slurm does not start"
            time.sleep(0.5)
        yield [*first, "srun", "--nodes=2", "--ntasks-per-node=2", "--kill-on-bad-exit"]
    finally:
        for daemon in daemons:
            daemon.terminate()
            daemon.wait(30)
