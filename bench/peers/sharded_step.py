#!/usr/bin/env python3
"""Times DeepSpeed or FSDP2 on the job of bench/step.cpp, and prints a line of JSON.

The model has the parameters of GPT-2 small and does no arithmetic, but writes every gradient in
every step. There are two ranks of one thread. The case `gloo` times a reduce-scatter of 64 MiB.
With `--device cuda --ranks 1 --parameters N`, it is the job of bench/cuda.cpp.
"""

import argparse
import json
import math
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch_adamw import ADAM, WEIGHT_AFTER_ONE_STEP

WIDTH = 768
GRADIENT = 2**-10

# The peers allocate large temporaries in every step, so each goal has its own allocator settings.
MALLOC = {
    "speed": "hugetlb=1:mmap_max=0:arena_max=1:trim_threshold=68719476736",
    "memory": "mmap_threshold=65536",
}

# The fastest found. contiguous_gradients=False looks faster, but gives a wrong norm.
ZERO: dict[str, dict[str, object]] = {
    "zero1": {"stage": 1, "reduce_bucket_size": 10**7, "reduce_scatter": False},
    "zero2": {"stage": 2, "reduce_bucket_size": 10**7, "reduce_scatter": False},
    "zero3": {"stage": 3, "reduce_bucket_size": 10**7},
}
ZERO["nvme"] = ZERO["zero3"] | {
    "sub_group_size": 10**7,
    "offload_optimizer": {
        "device": "nvme",
        "nvme_path": str(Path(tempfile.gettempdir(), "deepspeed-nvme")),
        "pipeline_read": True,
        "pipeline_write": True,
        "buffer_count": 16,
    },
}

# Takes a whole step, and returns the gradient's norm.
Step = Callable[[], float]
Measure = Callable[[argparse.Namespace], dict[str, float]]


class WriteGradients(torch.autograd.Function):
    """The identity on x. Its backward pass makes a gradient for each parameter."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, *params: torch.Tensor) -> torch.Tensor:
        ctx.shapes = [param.shape for param in params]
        return x.clone()

    @staticmethod
    def backward(ctx: Any, grad_x: torch.Tensor) -> tuple[torch.Tensor, ...]:
        value = GRADIENT * (dist.get_rank() + 1)
        return (grad_x, *(grad_x.new_full(shape, value) for shape in ctx.shapes))


class Layer(torch.nn.Module):
    def __init__(self, shapes: list[tuple[int, ...]]) -> None:
        super().__init__()
        for index, shape in enumerate(shapes):
            self.register_parameter(f"p{index}", torch.nn.Parameter(torch.ones(shape)))
        self.weight_seen = math.nan
        self.watched = False  # Reading a weight makes the host wait for a GPU.

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.watched:
            self.weight_seen = self.p0.view(-1)[-1].item()
        return WriteGradients.apply(x, *self.parameters())


def gpt2_small() -> torch.nn.Sequential:
    d = WIDTH
    norm: list[tuple[int, ...]] = [(d,), (d,)]
    block = [*norm, (d, 3 * d), (3 * d,), (d, d), (d,), *norm]
    block += [(d, 4 * d), (4 * d,), (4 * d, d), (d,)]
    layers: list[list[tuple[int, ...]]] = [[(50257, d), (1024, d)], *[block] * 12, norm]
    return torch.nn.Sequential(*map(Layer, layers))


def eight_layers(parameters: int) -> torch.nn.Sequential:
    return torch.nn.Sequential(*(Layer([(parameters // 8,)]) for _ in range(8)))


def loss_of(model: torch.nn.Module, device: str) -> torch.Tensor:
    return model(torch.ones(8, dtype=torch.bfloat16, device=device, requires_grad=True)).sum()


def with_deepspeed(model: torch.nn.Module, case: str, device: str) -> Step:
    import deepspeed

    # It serves inference alone, and would be compiled at every start.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    model.bfloat16()
    if case == "nvme":
        optimizer = deepspeed.ops.adam.DeepSpeedCPUAdam(model.parameters(), **ADAM)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), fused=True, **ADAM)
    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=optimizer,
        config={
            "train_micro_batch_size_per_gpu": 1,
            "bf16": {"enabled": True, "check_grad_overflow": False},
            "gradient_clipping": 1.0,
            "zero_optimization": ZERO[case],
            "zero_allow_untested_optimizer": True,
            "steps_per_print": 10**9,
        },
    )

    def step() -> float:
        engine.backward(loss_of(engine, device))
        engine.step()
        return float(engine.get_global_grad_norm())

    return step


def with_fsdp2(model: torch.nn.Sequential, device: str) -> Step:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = init_device_mesh(device, (dist.get_world_size(),))
    for module in [*model, model]:
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, **ADAM)

    def step() -> float:
        loss_of(model, device).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return float(norm.full_tensor())

    return step


def require_answer(what: str, actual: float, expected: float, tolerance: float = 0) -> None:
    if not math.isclose(actual, expected, rel_tol=tolerance):
        raise RuntimeError(f"wrong answer: {what} is {actual}, not {expected}")


def status_mib(field: str) -> float:
    words = Path("/proc/self/status").read_text().split()
    return int(words[words.index(field + ":") + 1]) / 1024


def wait_for_all() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    if dist.get_world_size() > 1:
        dist.barrier()


def median_ms(work: Callable[[], object], rounds: int) -> float:
    seconds = []
    for _ in range(rounds):
        wait_for_all()
        start = time.perf_counter()
        work()
        wait_for_all()
        seconds.append(time.perf_counter() - start)
    return 1e3 * statistics.median(seconds)


def time_step(case: str, rounds: int, device: str, parameters: int | None) -> dict[str, float]:
    ranks = dist.get_world_size()
    # The libraries themselves do not count as the step's memory.
    __import__("deepspeed" if case in ZERO else "torch.distributed.fsdp")
    before = status_mib("VmRSS")
    model = (eight_layers(parameters) if parameters else gpt2_small()).to(device)
    elements = sum(param.numel() for param in model.parameters())
    step = with_deepspeed(model, case, device) if case in ZERO else with_fsdp2(model, device)
    # Their norms are summed in fp32.
    require_answer("the norm", step(), GRADIENT * (ranks + 1) / 2 * math.sqrt(elements), 0.05)
    for layer in model:
        layer.watched = True
    step()
    for layer in model:
        require_answer("a weight", layer.weight_seen, WEIGHT_AFTER_ONE_STEP)
        layer.watched = False
    if device == "cuda":
        return {"ms": median_ms(step, rounds)}
    Path("/proc/self/clear_refs").write_text("5")
    ms = median_ms(step, rounds)
    peak = torch.tensor(status_mib("VmHWM") - before)
    dist.all_reduce(peak)
    return {"ms": ms, "peak MiB": peak.item() / ranks}


def time_reduce_scatter(rounds: int) -> dict[str, float]:
    ranks = dist.get_world_size()
    whole = torch.full((32 << 20,), dist.get_rank() + 1, dtype=torch.bfloat16)
    shard = torch.empty_like(whole.chunk(ranks)[0])
    dist.reduce_scatter_tensor(shard, whole)
    require_answer("the sum", shard[-1].item(), ranks * (ranks + 1) / 2)
    return {"ms": median_ms(lambda: dist.reduce_scatter_tensor(shard, whole), 3 * rounds)}


def time_case(arguments: argparse.Namespace) -> dict[str, float]:
    if arguments.case == "gloo":
        return time_reduce_scatter(arguments.rounds)
    return time_step(arguments.case, arguments.rounds, arguments.device, arguments.parameters)


def run_rank(rank: int, store: str, measure: Measure, arguments: argparse.Namespace) -> None:
    device = arguments.device
    results = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # DeepSpeed logs to the standard output.
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    torch.set_num_threads(1)
    if device == "cuda":
        torch.cuda.set_device(rank)
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=arguments.ranks)
    figures = measure(arguments)
    if rank == 0:
        print(json.dumps(figures), file=results, flush=True)
    dist.barrier()
    dist.destroy_process_group()


def launch(measure: Measure, arguments: argparse.Namespace) -> None:
    # With all of these set, DeepSpeed does not look for the machine's address.
    os.environ.update(
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT="29500",
        GLOO_SOCKET_IFNAME="lo",
        NCCL_SOCKET_IFNAME="lo",
        WORLD_SIZE=str(arguments.ranks),
        LOCAL_SIZE=str(arguments.ranks),
        OMP_NUM_THREADS="1",
        DS_ACCELERATOR=arguments.device,
        GLIBC_TUNABLES=":".join(f"glibc.malloc.{s}" for s in MALLOC[arguments.goal].split(":")),
    )
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(
            run_rank, (f"{folder}/store", measure, arguments), arguments.ranks
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=[*ZERO, "fsdp2", "gloo"])
    parser.add_argument("--goal", choices=MALLOC, default="speed")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--parameters", type=int, help="in 8 equal layers, in place of GPT-2's")
    launch(time_case, parser.parse_args())
