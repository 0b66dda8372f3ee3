#!/usr/bin/env python3
"""Times PyTorch's fused AdamW on the job of shardopt's `step` benchmark.

That is: bf16 gradients to fp32, the global norm, clipping, AdamW, and the cast to bf16 weights, in
the fewest passes that PyTorch's operators allow. Prints the median in milliseconds.
"""

import argparse
import statistics
import time

import torch


class Job:
    def __init__(self, size: int, device: torch.device) -> None:
        self.device = device
        self.master = torch.nn.Parameter(torch.ones(size, device=device))
        self.wide_gradient = self.master.grad = torch.zeros(size, device=device)
        self.gradient = torch.ones(size, device=device, dtype=torch.bfloat16)
        self.weight = torch.zeros_like(self.gradient)
        self.optimizer = torch.optim.AdamW([self.master], lr=0.125, weight_decay=0.5, fused=True)

    def step(self) -> float:
        start = time.perf_counter()
        with torch.no_grad():
            self.wide_gradient.copy_(self.gradient)
            norm = torch.linalg.vector_norm(self.gradient, dtype=torch.float32)
            # The fused kernel divides by this attribute, which GradScaler uses to unscale.
            vars(self.optimizer)["grad_scale"] = torch.clamp(norm + 1e-6, min=1.0)
            self.optimizer.step()
            self.weight.copy_(self.master)
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parameters", type=int, default=256 << 20)
    parser.add_argument("--device", default="cuda")
    arguments = parser.parse_args()

    job = Job(arguments.parameters, torch.device(arguments.device))
    job.step()
    expected = 1 - 0.125 * 0.5 - 0.125
    if job.weight[-1].item() != expected:
        raise SystemExit(f"wrong answer: the weight is {job.weight[-1].item()}, not {expected}")
    print(f"{1e3 * statistics.median(job.step() for _ in range(21)):.3f}")


if __name__ == "__main__":
    main()
