"""Each launcher finds rank 0 and an interface, with no variable from the user."""

import os
import re
import sys
from pathlib import Path

import pytest
import shardopt
import torch
from commands import finish, output_of, start
from machines import slurm, two_machines
from ranks import free_port, run
from test_training import plain_toy
from toy import Toy, assert_close

JOB = sys.executable, Path(__file__).with_name("job.py")
MPIRUN = "mpirun", "--allow-run-as-root", "--oversubscribe"


def require_results(folder, ranks):
    for rank in range(ranks):
        assert_close(torch.load(folder / str(rank)), plain_toy(3, ranks)[0])
        (folder / str(rank)).unlink()


def test_mpirun_serves_as_a_launcher(tmp_path):
    output_of(*MPIRUN, "-np", 2, *JOB, tmp_path, MASTER_PORT=str(free_port()))
    require_results(tmp_path, 2)


def with_own_meeting(rank, folder):
    for name in "WORLD_SIZE", "MASTER_ADDR":
        del os.environ[name]
    os.environ.update(PMI_RANK=str(rank), PMI_SIZE="2", MPI_LOCALNRANKS="1")
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    return shardopt.shard(Toy()).world_size


def test_a_script_that_has_found_rank_0_needs_no_address(tmp_path):
    assert run(2, with_own_meeting, tmp_path) == [2, 2]


def test_mpirun_on_two_machines_says_what_is_missing_and_then_runs(tmp_path):
    with two_machines(tmp_path) as (first, second):
        agent = tmp_path / "enter"
        enter = " ".join(f"'{word}'" for word in second)
        agent.write_text(f'#!/bin/sh\nshift\nexec {enter} sh -c "$*"\n')
        agent.chmod(0o755)
        mpirun = [*first, *MPIRUN, "--mca", "plm_rsh_agent", agent, "--host", "node08:1,node09:1"]
        assert "mpirun -x MASTER_ADDR=" in finish(start(*mpirun, *JOB, tmp_path))
        output_of(*mpirun, "-x", "MASTER_ADDR=node08", *JOB, tmp_path)
    require_results(tmp_path, 2)


def test_torchrun_on_two_machines(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=node08"]
    with two_machines(tmp_path) as machines:
        agents = [
            start(*machine, *torchrun, f"--node-rank={index}", JOB[1], tmp_path)
            for index, machine in enumerate(machines)
        ]
        for agent in agents:
            output = finish(agent)
            assert agent.returncode == 0, output
        alone = start(
            *machines[1], *JOB, tmp_path, RANK="1", WORLD_SIZE="2", MASTER_ADDR="10.9.9.9"
        )
        assert "MASTER_ADDR is '10.9.9.9', which this rank cannot reach" in finish(alone)
    require_results(tmp_path, 2)


def test_srun_on_two_machines(tmp_path):
    (tmp_path / "script.py").write_text(
        "import accelerate, torch\naccelerator = accelerate.Accelerator()\n"
        "batch = next(iter(accelerator.prepare(torch.utils.data.DataLoader(range(8)))))\n"
        "own = torch.tensor([[batch, accelerator.local_process_index]])\n"
        "assert accelerator.gather(own).tolist() == [[0, 0], [1, 1], [2, 0], [3, 1]]"
    )
    with two_machines(tmp_path) as machines, slurm(machines, tmp_path) as srun:
        output_of(*srun, *JOB, tmp_path)
        output_of(*srun, "--mpi=pmi2", sys.executable, "-m", "shardopt.run", tmp_path / "script.py")
    require_results(tmp_path, 4)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(["--fail"], "rank 3 raised ValueError: bad batch"), (["--die", "--hybrid"], ".*lost rank 3")],
)
def test_two_machines_train_and_hear_of_a_failure(tmp_path, flags, cause):
    def train(machines, *flags):
        meeting = {"MASTER_ADDR": "10.0.0.1", "MASTER_PORT": "29500", "WORLD_SIZE": "4"}
        processes = [
            start(*machines[rank // 2], *JOB, tmp_path, *flags, RANK=str(rank), **meeting)
            for rank in range(4)
        ]
        return [(finish(each), each.returncode) for each in processes]

    with two_machines(tmp_path) as machines:
        for output, status in train(machines, *flags[1:]):
            assert status == 0, output
        require_results(tmp_path, 4)
        for output, status in train(machines, *flags)[:3]:
            assert status == 1
            assert re.search(f"GroupError: {cause}", output), output
