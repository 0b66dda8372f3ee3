"""Usage: with_deepspeed.py --deepspeed_config FILE --folder FOLDER --steps N. It resumes."""

import argparse
from pathlib import Path

import deepspeed
import torch
from deepspeed.ops.adam import FusedAdam
from deepspeed.utils import safe_get_full_fp32_param
from toy import ADAM, Toy, toy_loss

parser = deepspeed.add_config_arguments(argparse.ArgumentParser())
parser.add_argument("--folder", type=Path)
parser.add_argument("--steps", type=int)
parser.add_argument("--local_rank", type=int, required=True)
args = parser.parse_args()

deepspeed.init_distributed()
model = Toy()
optimizer = FusedAdam(model.parameters(), **ADAM)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
engine, *_ = deepspeed.initialize(args, model, optimizer, lr_scheduler=scheduler)
path, state = engine.load_checkpoint(args.folder)
if path is None:
    with deepspeed.zero.GatheredParameters(model.embed.weight, modifier_rank=1):
        if args.local_rank == 1:
            model.embed.weight.data[0] = 0

for index in range(state["index"] if path else 0, 2 * args.steps):
    engine.backward(toy_loss(engine, index // 2, 2 * args.local_rank + index % 2))
    engine.step()
engine.save_checkpoint(args.folder, client_state={"index": index + 1})
weights = {name: safe_get_full_fp32_param(each) for name, each in model.named_parameters()}
if engine.global_rank == 0:
    torch.save([weights, engine.get_global_grad_norm()], args.folder / "result.pt")
