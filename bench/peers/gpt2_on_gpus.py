#!/usr/bin/env python3
"""Trains GPT-2 small on all GPUs under shardopt, FSDP2 and DDP, in turns, compiled and not.

It is bf16 with fp32 masters, AdamW and clipping at 1, on 8 x 1,024 tokens for each rank. Each line
of the output has a case, whether it is compiled, the milliseconds of a step and the peak in MiB.
"""

import argparse
import gc
import os
import statistics
import time
from collections.abc import Callable

import shardopt
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

SMALL = "SHARDOPT_BENCH_SMALL" in os.environ
WORDS, CONTEXT, WIDTH, HEADS, LAYERS, BATCH = (
    (64, 8, 32, 2, 2, 2) if SMALL else (50304, 1024, 768, 12, 12, 8)
)
ADAM = {"lr": 1e-4, "weight_decay": 0.01}
CASES = ("shardopt2", "shardopt3", "fsdp2", "ddp")


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.qkv(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Gpt2(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WORDS, bias=False)
        self.head.weight = self.words.weight
        for table in self.words, self.places:
            nn.init.normal_(table.weight, std=0.02)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.words(tokens) + self.places.weight
        for block in self.blocks:
            x = block(x)
        logits = self.head(self.norm(x)).flatten(0, 1).float()
        return nn.functional.cross_entropy(logits, tokens.roll(-1, 1).flatten())


def make_step(case: str, is_compiled: bool) -> Callable[[torch.Tensor], torch.Tensor]:
    torch.manual_seed(0)
    model: nn.Module = Gpt2()
    for block in model.blocks if is_compiled else ():
        block.compile(backend="aot_eager" if SMALL else "inductor")
    optimizer: torch.optim.Optimizer
    if case.startswith("shardopt"):
        options = {"stage": int(case[-1]), "precision": "bf16", "max_grad_norm": 1.0} | ADAM
        optimizer = shardopt.shard(model, units=[Block], **options)
    else:
        if case == "ddp":
            model = nn.parallel.DistributedDataParallel(model.cuda(), gradient_as_bucket_view=True)
        else:
            for module in (*model.blocks, model):
                fully_shard(module, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
        optimizer = torch.optim.AdamW(model.parameters(), fused=True, **ADAM)

    def step(tokens: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cuda", torch.bfloat16, enabled=case == "ddp"):
            loss: torch.Tensor = model(tokens)
        loss.backward()
        if not case.startswith("shardopt"):
            nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def measure(case: str, is_compiled: bool, steps: int) -> tuple[float, float, float]:
    """The milliseconds, the MiB and the last loss."""
    gc.collect()
    time.sleep(0.1)  # The last case's shards go once all ranks have dropped theirs.
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step = make_step(case, is_compiled)
    tokens = torch.randint(WORDS, (BATCH, CONTEXT), generator=torch.manual_seed(dist.get_rank()))
    tokens = tokens.cuda()
    for count in min(3, steps), steps:  # The first are the warm-up.
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            loss = step(tokens)
        torch.cuda.synchronize()
    milliseconds = (time.perf_counter() - start) / steps * 1e3
    return milliseconds, (torch.cuda.max_memory_allocated() - before) / 2**20, loss.item()


def main(rank: int, arguments: argparse.Namespace) -> None:
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", rank=rank, world_size=arguments.ranks)
    for is_compiled in False, True:
        torch.compiler.reset()
        passes = [
            {case: measure(case, is_compiled, arguments.steps) for case in CASES}
            for _ in range(arguments.passes)
        ]
        for case in CASES:
            ms, mib, loss = map(statistics.median, zip(*(x[case] for x in passes), strict=True))
            if abs(loss / passes[0]["ddp"][2] - 1) > 0.02:
                raise SystemExit(
                    f"{case} ends at a loss of {loss}, and DDP at {passes[0]['ddp'][2]}"
                )
            if rank == 0:
                print(
                    case, "compiled" if is_compiled else "eager", f"{ms:.2f} {mib:.1f}", flush=True
                )
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2 if SMALL else torch.cuda.device_count())
    parser.add_argument("--passes", type=int, default=1 if SMALL else 3)
    parser.add_argument("--steps", type=int, default=1 if SMALL else 15)
    given = parser.parse_args()
    os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    os.environ.setdefault("MASTER_PORT", "29517")
    torch.multiprocessing.spawn(main, (given,), given.ranks)
