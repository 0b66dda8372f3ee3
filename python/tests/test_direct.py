"""Large gradients go straight into their leases. `both` also takes that way at odd stages."""

import shardopt
import torch
from both import DEVICE, same_as_plain, values
from ranks import cpu_only, run
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode


class Tied(nn.Module):
    def __init__(self, words=40, width=12, padding=None):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(words, width, padding)
        self.twice = nn.Linear(width, width)
        self.matrix = nn.Parameter(torch.randn(width, width) / width)
        self.shift = nn.Parameter(torch.zeros(width))
        self.head = nn.Linear(width, words, bias=False)
        self.head.weight = self.embed.weight
        self.to(DEVICE)

    def forward(self, ids):
        x = self.twice(self.embed(ids)).relu_()
        x = self.twice(x.transpose(0, 1)).flatten(0, 1)
        return self.head(torch.addmm(self.shift, x, self.matrix)).float().square().mean()


def train_tied(on, padding):
    model = Tied(padding=padding)
    optimizer = on.shard(model)
    for step in range(3):
        random = torch.Generator().manual_seed(10 * step + on.rank)
        ids = torch.randint(34, 40, (3, 5), generator=random, dtype=torch.int32)
        model(ids.to(DEVICE)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return values(model)


@same_as_plain(cases=[(None,), (35,), (-1,)])
def test_tied_and_repeated_weights(on, padding):
    return train_tied(on, padding)


@same_as_plain(precision="bf16", tolerance=1e-3)
def test_under_autocast(on):
    return train_tied(on, None)


class Largest(TorchDispatchMode):
    """Of the tensors that operators allocate."""

    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if torch.is_tensor(result) and function._schema.returns[0].alias_info is None:
            self.elements = max(self.elements, result.numel())
        return result


def largest_in_backward(_, is_hooked):
    model = Tied(4096, 64)
    shardopt.shard(model, stage=3)
    if is_hooked:
        model.embed.weight.register_hook(lambda gradient: gradient)
    loss = model(torch.ones(2, 2, dtype=torch.long))
    with Largest() as largest:
        loss.backward()
    return largest.elements


@cpu_only
def test_no_tensor_has_the_size_of_the_weight_unless_a_hook_must_see_it():
    assert run(2, largest_in_backward, False)[0] == 4 * 4096
    assert run(2, largest_in_backward, True)[0] == 64 * 4096
