#!/usr/bin/env python3
"""Times real training steps of one of the models in models.py, and prints a line of JSON.

It is AdamW with clipping at 1, on two ranks of one thread. The case `compute` runs forward and
backward alone, which no optimizer can beat.
"""

import argparse
from collections.abc import Callable

import torch
import torch.distributed as dist
from models import RECIPES
from sharded_step import MALLOC, ZERO, launch, median_ms, status_mib

ADAM = {"lr": 1e-4, "weight_decay": 0.01}
CASES = ["compute", "shardopt2", "shardopt3", "zero2", "zero3", "fsdp2"]


def blocks_of(model: torch.nn.Module) -> torch.nn.ModuleList:
    return next(each for each in model.modules() if isinstance(each, torch.nn.ModuleList))


def adamw(model: torch.nn.Module) -> torch.optim.Optimizer:
    trained = [each for each in model.parameters() if each.requires_grad]
    return torch.optim.AdamW(trained, fused=True, **ADAM)


def set_up(
    case: str, model: torch.nn.Module, is_bf16: bool
) -> tuple[torch.nn.Module, Callable[[torch.Tensor], object]]:
    """Returns the module to call, and what takes its loss through a step."""
    if case == "compute":
        return model, lambda loss: (loss.backward(), model.zero_grad())
    if case.startswith("shardopt"):
        import shardopt

        policies = {"stage": int(case[-1]), "precision": "bf16" if is_bf16 else "fp32"}
        opt = shardopt.shard(model, max_grad_norm=1.0, device="cpu", **policies, **ADAM)
        return model, lambda loss: (opt.backward(loss), opt.step())
    if case in ZERO:
        import deepspeed

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        engine, *_ = deepspeed.initialize(
            model=model,
            optimizer=adamw(model),
            config={
                "train_micro_batch_size_per_gpu": 1,
                "bf16": {"enabled": is_bf16},
                "gradient_clipping": 1.0,
                "zero_optimization": ZERO[case],
                "zero_allow_untested_optimizer": True,
            },
        )
        return engine, lambda loss: (engine.backward(loss), engine.step())

    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    policy = MixedPrecisionPolicy(torch.bfloat16 if is_bf16 else None)
    for module in (*blocks_of(model), model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    optimizer = adamw(model)

    def step(loss: torch.Tensor) -> None:
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    return model, step


def time_training(arguments: argparse.Namespace) -> dict[str, float]:
    recipe = RECIPES[arguments.model]
    with torch.device("meta"):  # Its libraries do not count as its memory.
        recipe.make()
    before = status_mib("VmRSS")
    torch.manual_seed(0)
    model = recipe.make()
    for block in blocks_of(model) if recipe.compiles_blocks else ():
        block.compile()
    model, finish = set_up(arguments.case, model, recipe.is_bf16)
    losses = []

    def step() -> None:
        loss = recipe.loss(model, torch.Generator().manual_seed(dist.get_rank()))
        finish(loss)
        losses.append(loss.item())

    median_ms(step, 3)
    ms = median_ms(step, arguments.rounds)
    peak = torch.tensor(status_mib("VmHWM") - before)
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    return {"ms": ms, "peak MiB": peak.item(), "loss": losses[2]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--model", choices=RECIPES, default="gpt2")
    parser.add_argument("--goal", choices=MALLOC, default="speed")
    parser.add_argument("--rounds", type=int, default=5)
    parser.set_defaults(device="cpu", ranks=2)
    launch(time_training, parser.parse_args())
