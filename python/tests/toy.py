"""A small network in plain PyTorch, and the one-process training that sharded runs must match."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

WIDTH = 24
ADAM = {"lr": 1e-3, "eps": 1e-4, "weight_decay": 0.1}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 2 * WIDTH + 1)
        self.down = nn.Linear(2 * WIDTH + 1, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Toy(nn.Module):
    """Its head is tied to its embedding, and `spare` is never used."""

    def __init__(self, reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(50, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.spare = nn.Linear(3, 3)
        self.head = nn.Linear(WIDTH, 50, bias=False)
        self.head.weight = self.embed.weight
        self.reentrant = reentrant

    def forward(self, tokens):
        tokens = tokens.to(self.embed.weight.device)
        x = self.embed(tokens) / 4
        for block in self.blocks:
            x = (
                block(x)
                if self.reentrant is None
                else checkpoint(block, x, use_reentrant=self.reentrant)
            )
        return nn.functional.cross_entropy(
            self.head(x).float().flatten(0, 1), tokens.roll(1).flatten()
        )


def tokens(step, rank):
    return torch.randint(50, (2, 7), generator=torch.Generator().manual_seed(100 * step + rank))


def toy_loss(model, step, rank):
    return model(tokens(step, rank))


def train(opt, model, steps, loss_of=toy_loss, scheduler=None):
    """Returns each step's result."""
    results = []
    for step in steps:
        opt.backward(loss_of(model, step, opt.rank))
        results.append(opt.step())
        if scheduler:
            scheduler.step()
    return results


def train_plainly(optimizers, model, steps, ranks, loss_of=toy_loss, clip=None, scheduler=None):
    """Returns each step's norm."""
    norms = []
    for step in steps:
        for rank in range(ranks):
            (loss_of(model, step, rank) / ranks).backward()
        norms.append(float(nn.utils.clip_grad_norm_(model.parameters(), clip or torch.inf)))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        if scheduler:
            scheduler.step()
    return norms


def masters(opt, model):
    return {name: opt.master_weight(param) for name, param in model.named_parameters()}


def weights(model):
    return {name: param.detach().clone() for name, param in model.named_parameters()}


def assert_close(got, wanted, tolerance=1e-5):
    torch.testing.assert_close(got, wanted, rtol=0, atol=tolerance, check_device=False)
