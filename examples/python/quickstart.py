# Start it with `torchrun --nproc-per-node gpu quickstart.py`, or on CPUs with a number.
import shardopt
import torch
from torch import nn

model = nn.Sequential(nn.Linear(2, 256), nn.ReLU(), nn.Linear(256, 1))
opt = shardopt.shard(model, stage=3, precision="bf16", lr=0.01, max_grad_norm=1.0)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(opt, 500)
torch.manual_seed(opt.rank)  # Each rank has its own batch.

for step in range(501):
    x = torch.randn(64, 2, device=opt.device)
    loss = (model(x)[:, 0] - x[:, 0].sin() * x[:, 1]).square().mean()
    opt.backward(loss)
    opt.step()
    scheduler.step()
    if opt.rank == 0 and step % 100 == 0:
        print(f"step {step:3}  loss {loss.item():.4f}")
