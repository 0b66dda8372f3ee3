"""Short training programs, drawn from a fixed seed, give what they give in plain PyTorch."""

import copy
import io
import os
import tempfile
from functools import partial
from pathlib import Path

import torch
from both import DEVICE, WIDTH, Net, adamw, compare, ordinary, sgd, values
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from ranks import run
from torch import nn

OPTIMIZERS = {
    "sgd": sgd,
    "adamw": adamw,
    "amsgrad": partial(torch.optim.AdamW, lr=0.01, eps=1e-3, amsgrad=True),
}


class Program:
    """Its actions are backward passes, what comes after one, and what comes between steps."""

    def __init__(self, on, optimizer):
        self.on, self.make, self.seen, self.batches = on, OPTIMIZERS[optimizer], [], 0
        self.model = Net()
        self.model.layers[0].requires_grad_(False)
        self.optimizer = on.shard(self.model, self.make)
        self.average = [each.detach().clone() for each in self.model.parameters()]

    def _loss(self):
        self.batches += 1
        return self.on.loss(self.model, self.batches)

    def _see(self, value):
        self.seen.append(ordinary(value))

    def pass_plainly(self, _):
        self._loss().backward()

    def pass_without_sync(self, _):
        with self.model.no_sync():
            self._loss().backward()
        self._loss().backward()

    def pass_with_two_losses(self, _):
        (self._loss() + self._loss()).backward()

    def pass_with_a_weight_penalty(self, layer):
        (self._loss() + layer.norm.weight.square().sum() + layer.up.weight.norm()).backward()

    def pass_with_a_gradient_penalty(self, _):
        x = self.on.batch(99).requires_grad_()
        (slope,) = torch.autograd.grad(self.model(x).float().sum(), x, create_graph=True)
        (self._loss() + slope.square().mean()).backward()

    def after_clip(self, _):
        self._see(nn.utils.clip_grad_norm_(self.model.parameters(), 0.5))

    def after_read(self, layer):
        self._see(layer.down.weight.grad)

    def after_scale(self, layer):
        if layer.up.weight.grad is not None:
            layer.up.weight.grad *= 3

    def after_drop(self, layer):
        layer.zero_grad()

    def after_zero(self, layer):
        layer.zero_grad(set_to_none=False)

    def between_evaluate(self, _):
        with torch.no_grad():
            self._see(self._loss())

    def between_write(self, layer):
        layer.up.weight.data[::3] *= 0.5
        nn.init.constant_(layer.down.bias[:4], 0.125)

    def between_write_gathered(self, layer):
        with self.on.gathered():
            layer.down.weight.data[0, 0] = 0.25

    def between_toggle(self, layer):
        layer.requires_grad_(not layer.up.weight.requires_grad)

    def between_average(self, _):
        for mine, now in zip(self.average, self.model.parameters(), strict=True):
            mine.lerp_(now.detach(), 0.5)

    def between_swap_with_average(self, _):
        for mine, now in zip(self.average, self.model.parameters(), strict=True):
            was = now.detach().clone()
            now.data.copy_(mine)
            mine.copy_(was)

    def between_copy(self, layer):
        self._see(copy.deepcopy(layer)(torch.ones(WIDTH, device=DEVICE)))

    def between_checkpoint(self, _):
        self.on.save(self.optimizer)
        self._restart()
        self.on.resume(self.optimizer)

    def between_state_dicts(self, _):
        file = io.BytesIO()
        torch.save([self.model.state_dict(), self.optimizer.state_dict()], file)
        weights, state = torch.load(io.BytesIO(file.getvalue()))
        self._restart()
        self.model.load_state_dict(weights)
        self.optimizer.load_state_dict(state)

    def _restart(self):
        earlier, self.model = self.model, Net(seed=1)
        for old, new in zip(earlier.parameters(), self.model.parameters(), strict=True):
            new.requires_grad_(old.requires_grad)
        self.optimizer = self.on.shard(self.model, self.make)


def play(on, optimizer, steps):
    program = Program(on, optimizer)

    def act(actions):
        for name, layer in actions:
            getattr(program, name)(program.model.layers[layer])

    for passes, between in steps:
        for backward, after in passes:
            act([backward, *after])
        program.optimizer.step()
        program.optimizer.zero_grad()
        act(between)
    return program.seen, program.average, values(program.model)


def actions(start):
    names = [name for name in vars(Program) if name.startswith(start)]
    return st.tuples(st.sampled_from(names), st.integers(0, 2))


PASSES = st.tuples(actions("pass"), st.lists(actions("after"), max_size=2))
STEPS = st.tuples(
    st.lists(PASSES, min_size=1, max_size=3), st.lists(actions("between"), max_size=3)
)
SHARDINGS = st.one_of(
    st.fixed_dictionaries({"stage": st.integers(0, 3)}),
    st.fixed_dictionaries({"stage": st.integers(1, 3), "offload": st.just("cpu")}),
    st.just({"stage": 3, "offload": "cpu-all"}),
)


@settings(
    max_examples=int(os.environ.get("SHARDOPT_EXAMPLES", "40")),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(
    ranks=st.integers(1, 3),
    sharding=SHARDINGS,
    precision=st.sampled_from(["fp32", "bf16"]),
    optimizer=st.sampled_from(list(OPTIMIZERS)),
    steps=st.lists(STEPS, min_size=2, max_size=4),
)
def test_a_program(ranks, sharding, precision, optimizer, steps):
    # A last bit of a master may tip its rounding to bf16, which has 8 bits.
    tolerance = 1e-4 if precision == "fp32" else 2e-2
    with tempfile.TemporaryDirectory() as folder:
        run(
            ranks, compare, play, Path(folder), precision, tolerance, [sharding], (optimizer, steps)
        )
