"""A 16-bit precision is autocast: the same numbers, and nothing else is rounded."""

import safetensors.torch
import shardopt
import torch
from both import DEVICE, WIDTH, Layer, Net, adamw, same_as_plain, values
from ranks import run
from torch import nn


class Mixed(Layer):
    """Autocast rounds none of the last three uses."""

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(WIDTH)
        self.table = nn.Embedding(5, WIDTH)
        self.gate = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        x = super().forward(x + 9.5) + self.table.weight
        with torch.autocast(DEVICE, enabled=False):
            return x + self.gate(x.float()).tanh() * self.up.weight.mean()


@same_as_plain(precision="bf16", tolerance=0, cases=[(Layer,), (Mixed,)])
def test_a_forward_pass_has_the_bits_of_autocast(on, layer):
    model = Net(layer)
    on.shard(model)
    out = model(on.batch(0))
    return out, model.eval()(on.batch(1)), values(model), model.head.weight.dtype == torch.float32


@same_as_plain(precision="bf16", tolerance=1e-6)
def test_training_has_the_numbers_of_autocast(on):
    model = Net()
    optimizer = on.shard(model)
    on.loss(model, 0).backward()
    on.loss(model, 1).backward()
    gradients = [each.grad.clone() for each in model.parameters()]
    optimizer.step()
    return gradients, values(model)


class WithTargets(Net):
    def forward(self, x, targets):
        return (super().forward(x) - targets).square().mean(), targets


@same_as_plain(precision="bf16", tolerance=0)
def test_inputs_are_not_rounded(on):
    model = WithTargets()
    on.shard(model)
    return model(on.batch(0), 1000 + on.batch(1)[:, :3])


@same_as_plain(tolerance=1e-6)
def test_the_users_own_autocast(on):
    model = Net()
    optimizer = on.shard(model)
    with torch.autocast(DEVICE, torch.bfloat16):
        loss = on.loss(model, 0) + on.loss(model, 1)
    loss.backward()
    optimizer.step()
    return values(model)


@same_as_plain(tolerance=1e-2)
def test_a_model_that_was_cast_stays_so(on):
    model = Net().bfloat16()
    optimizer = on.shard(model)
    out = model(on.batch(0).bfloat16())
    out.square().mean().backward()
    optimizer.step()
    return out, values(model)


def take_every_road(rank, folder, stage):
    model = Net()
    model.layers[0].requires_grad_(False)
    wanted = values(model)
    opt = shardopt.shard(
        model, optimizer=adamw(model.parameters()), stage=stage, precision="bf16", device=DEVICE
    )
    opt.save(folder)
    model.load_state_dict(Net(seed=1).state_dict())
    opt.resume(folder)
    opt.export(folder / "model.safetensors")
    with opt.gathered():
        inside = values(model)
    for got in (values(model), inside, safetensors.torch.load_file(folder / "model.safetensors")):
        torch.testing.assert_close(got, wanted, rtol=0, atol=0)


def test_every_road_out_gives_the_weights_unrounded(tmp_path):
    for stage in (1, 3):
        run(2, take_every_road, tmp_path / str(stage), stage)
