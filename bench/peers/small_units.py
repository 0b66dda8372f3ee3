#!/usr/bin/env python3
"""What a step costs for each unit, beyond the model's own passes, with 1,000 tiny units.

The cases take turns in the same two ranks. It prints a line of JSON, in microseconds.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import shardopt
import torch
import torch.distributed as dist
from sharded_step import launch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

UNITS = 1000
CASES = ("plain", "shardopt", "fsdp2")


def make_step(case: str) -> Callable[[], None]:
    model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(UNITS)))
    if case == "fsdp2":
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    if case == "shardopt":
        shardopt.shard(model, optimizer=optimizer, stage=3, units=[nn.Linear], device="cpu")

    def step() -> None:
        model(torch.ones(1, 16)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def time_units(arguments: argparse.Namespace) -> dict[str, float]:
    steps = {case: make_step(case) for case in CASES}
    seconds: dict[str, list[float]] = {case: [] for case in CASES}
    for _ in range(2 + arguments.rounds):
        for case, step in steps.items():
            dist.barrier()
            start = time.perf_counter()
            step()
            seconds[case].append(time.perf_counter() - start)
    medians = {case: statistics.median(each[2:]) * 1e6 / UNITS for case, each in seconds.items()}
    return {case: round(medians[case] - medians["plain"]) for case in CASES[1:]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.set_defaults(device="cpu", ranks=2, goal="speed")
    launch(time_units, parser.parse_args())
