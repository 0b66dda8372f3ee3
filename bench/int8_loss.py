"""Fine-tunes distilgpt2 with exact and with 8-bit gathers, and prints the held-out losses.

torchrun --nproc-per-node 2 bench/int8_loss.py

The text is Python's own manual. Each loss is that of the master weights, in a plain model.
"""

import copy
from pydoc_data.topics import topics

import shardopt
import torch
import transformers

NAME, STEPS, CONTEXT = "distilbert/distilgpt2", 100, 128

tokens = transformers.AutoTokenizer.from_pretrained(NAME)("".join(topics.values())).input_ids
rows = torch.tensor(tokens[: len(tokens) // CONTEXT * CONTEXT]).view(-1, 1, CONTEXT)
rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
held_out, training = rows[:20], rows[20:]


def held_out_loss(model: torch.nn.Module) -> float:
    with torch.no_grad():
        return sum(float(model(row, labels=row).loss) for row in held_out) / len(held_out)


pretrained = transformers.AutoModelForCausalLM.from_pretrained(NAME)
losses = {"before": held_out_loss(pretrained)}
for gather in ("exact", "int8"):
    model = copy.deepcopy(pretrained).bfloat16()  # So that the embeddings are quantized too.
    opt = shardopt.shard(model, stage=3, gather=gather, lr=1e-4, max_grad_norm=1.0, device="cpu")
    for step in range(STEPS):
        row = training[step * opt.world_size + opt.rank]
        opt.backward(model(row, labels=row).loss)
        opt.step()
    trained = copy.deepcopy(pretrained)
    for name, param in trained.named_parameters():
        param.data.copy_(opt.master_weight(name))
    losses[gather] = held_out_loss(trained)
if opt.rank == 0:
    print(losses)
