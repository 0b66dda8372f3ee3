#!/usr/bin/env python3
"""Fine-tunes distilgpt2 with train_gpt and with PyTorch, and fails unless the losses agree.

train_gpt runs at stage 3 on 2 ranks, is stopped, resumes on 3, and exports. transformers then opens
the export. Needs `pip install torch transformers`, and 5 GB of disk.
"""

import argparse
import json
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import torch
import transformers
from make_tokens import fetch, write_tokens

ROOT = Path(__file__).resolve().parents[2]
STEPS, BATCH, CONTEXT, RATE, TOLERANCE = 10, 6, 32, 1e-4, 1e-3


def batch_of(tokens: list[int], step: int) -> torch.Tensor:
    """The sequences that Corpus::batch picks for seed 0, each with one more token."""
    mask = 2**64 - 1
    rows = []
    for index in range(step * BATCH, (step + 1) * BATCH):
        z = (mask + (index + 1) * 0x9E3779B97F4A7C15) & mask
        z = ((z ^ (z >> 30)) * 0xBF58476D1CE4E5B9) & mask
        z = ((z ^ (z >> 27)) * 0x94D049BB133111EB) & mask
        start = (z ^ (z >> 31)) % (len(tokens) - CONTEXT)
        rows.append(tokens[start : start + CONTEXT + 1])
    return torch.tensor(rows)


def loss_of(model: torch.nn.Module, batch: torch.Tensor) -> torch.Tensor:
    logits = model(batch[:, :-1]).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())


def pytorch_losses(folder: Path, tokens: list[int]) -> list[float]:
    """With train_gpt's defaults, and no dropout. The last loss is the trained model's."""
    model = transformers.GPT2LMHeadModel.from_pretrained(folder).eval()
    groups = [
        {"params": [p for p in model.parameters() if p.dim() > 1], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=RATE, betas=(0.9, 0.95))
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, STEPS // 10, STEPS)
    losses = []
    for step in range(STEPS):
        loss = loss_of(model, batch_of(tokens, step))
        losses.append(loss.item())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return [*losses, loss_of(model, batch_of(tokens, STEPS)).item()]


def shardopt_losses(program: Path, folder: Path, work: Path, tokens: list[int]) -> list[float]:
    metrics = work / "metrics"
    metrics.touch()
    flags = {
        "data": work / "tokens.bin",
        "init": folder,
        "checkpoint": work / "run",
        "export": work / "tuned/model.safetensors",
        "metrics": metrics,
        "stage": 3,
        "precision": "fp32",
        "steps": STEPS,
        "batch": BATCH,
        "context": CONTEXT,
        "lr": RATE,
    }
    command = [str(program), *(f"--{name}={value}" for name, value in flags.items())]
    with subprocess.Popen([*command, "--ranks=2"]) as first:
        while first.poll() is None and metrics.read_text().count("\n") < 4:
            time.sleep(0.05)
        first.terminate()
    if not 0 < metrics.read_text().count("\n") < STEPS:
        raise SystemExit("the first run did not stop midway")
    subprocess.run([*command, "--ranks=3"], check=True)

    shutil.copy(folder / "config.json", work / "tuned")
    tuned = transformers.GPT2LMHeadModel.from_pretrained(work / "tuned").eval()
    losses = [json.loads(line)["loss"] for line in metrics.read_text().splitlines()]
    return [*losses, loss_of(tuned, batch_of(tokens, STEPS)).item()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", type=Path, default=ROOT / "build/release/bin/train_gpt")
    program = parser.parse_args().program
    folder = fetch("distilbert/distilgpt2")
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        tokens = write_tokens(folder, sorted(ROOT.glob("docs/*.md")), work / "tokens.bin")
        ours = shardopt_losses(program, folder, work, tokens)
    theirs = pytorch_losses(folder, tokens)
    print(f"{'step':>8} {'shardopt':>10} {'PyTorch':>10}")
    for label, a, b in zip([*range(1, STEPS + 1), "export"], ours, theirs, strict=True):
        print(f"{label:>8} {a:10.6f} {b:10.6f}")
    worst = max(abs(a - b) for a, b in zip(ours, theirs, strict=True))
    print(f"largest difference: {worst:.1e}")
    if worst > TOLERANCE:
        raise SystemExit(f"that is more than {TOLERANCE}")


if __name__ == "__main__":
    main()
