"""Runs real launchers."""

import os
import subprocess
import sys
from pathlib import Path

from ranks import DEVICE, free_port

#: The GPU bundle has the package, but not its command.
SHARDOPT = [sys.executable, "-c", "from shardopt._command import main; main()"]
if (_installed := Path(sys.executable).with_name("shardopt")).exists() and DEVICE == "cpu":
    SHARDOPT = [_installed]


def start(*command, **variables):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"} | variables
    return subprocess.Popen(
        list(map(str, command)),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=environment,
    )


def finish(process):
    try:
        return process.communicate(timeout=600)[0]
    finally:
        process.terminate()


def output_of(*command, **variables):
    process = start(*command, **variables)
    output = finish(process)
    assert process.returncode == 0, output
    return output


def torchrun():
    return [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        f"--master-port={free_port()}",
    ]


def shardopt_launch(folder, zero_stage=3):
    """With the kind of file that a user of DeepSpeed has."""
    path = folder / "accelerate.yaml"
    path.write_text(
        "compute_environment: LOCAL_MACHINE\ndistributed_type: DEEPSPEED\nnum_processes: 2\n"
        f"deepspeed_config:\n  zero_stage: {zero_stage}\n"
    )
    return [*SHARDOPT, "launch", f"--config_file={path}", f"--main_process_port={free_port()}"]
