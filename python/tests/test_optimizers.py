"""Any optimizer gives its own result. Kernels stand in only for those that they reproduce."""

from functools import partial

import pytest
import shardopt
import torch
from both import DEVICE, Net, same_as_plain, values
from ranks import run
from torch import optim


class Lamb(optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 0.01})

    @torch.no_grad()
    def step(self):
        for param in self.param_groups[0]["params"]:
            mean = self.state[param].setdefault("mean", torch.zeros_like(param))
            update = mean.lerp_(param.grad, 0.1) / (param.grad.abs() + 1e-2)
            trust = torch.where(param.norm() > 0, param.norm() / update.norm(), 1)
            param.add_(update * trust, alpha=-self.param_groups[0]["lr"])


class AdamW(optim.AdamW):
    """It only has the name."""

    def step(self):
        for param in self.param_groups[0]["params"]:
            param.grad.sub_(param.grad.mean(-1, keepdim=True))
        super().step()


@torch.library.custom_op("tests::vote", mutates_args=("votes", "weight"))
def vote(
    gradient: torch.Tensor, votes: torch.Tensor, weight: torch.Tensor, by: torch.Tensor
) -> None:
    votes += (gradient * 30).clamp(-3, 3).to(torch.int8)
    weight.data -= votes * by


class Quantized(optim.Optimizer):
    """As with bitsandbytes, its moment is of 8 bits, and an operator of its own updates."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.01})

    @torch.no_grad()
    def step(self):
        for param in self.param_groups[0]["params"]:
            state = self.state[param]
            votes = state.get("votes", torch.zeros_like(param, dtype=torch.int8))
            state["votes"] = votes.to(torch.int8)
            vote(param.grad, state["votes"], param, torch.full((1,), 1e-3, device=DEVICE))


def with_hook(params):
    optimizer = optim.SGD(params, 0.1)
    optimizer.register_step_post_hook(
        lambda each, *_: [param.data.clamp_(-0.2, 0.2) for param in each.param_groups[0]["params"]]
    )
    return optimizer


KINDS = [
    partial(optim.AdamW, eps=1e-3, amsgrad=True),
    partial(optim.Adam, eps=1e-3, maximize=True, fused=True),
    partial(optim.SGD, momentum=0.9, dampening=0.5, foreach=True),
    partial(optim.Adagrad, eps=1e-3),
    partial(optim.NAdam, eps=1e-3),
    partial(AdamW, eps=1e-3),
    *(optim.Adafactor, optim.Adadelta, optim.ASGD, Lamb, Quantized, with_hook),
]


@same_as_plain(cases=[(each,) for each in KINDS], settings=[{"stage": 1}, {"stage": 3}])
def test_an_optimizer_trains_saves_and_resumes(on, kind):
    model = Net()
    optimizer = on.shard(model, kind)
    on.train(model, optimizer, range(2))
    on.save(optimizer)
    state = optimizer.state_dict()["state"]
    model = Net(seed=1)
    optimizer = on.shard(model, kind)
    on.resume(optimizer)
    return state, on.train(model, optimizer, [2])


@same_as_plain(tolerance=1e-4)
def test_an_optimizer_that_calls_a_closure_many_times(on):
    model = Net()
    optimizer = on.shard(model, partial(optim.LBFGS, lr=0.1, max_iter=3))

    def closure():
        optimizer.zero_grad()
        loss = on.loss(model, 0)
        loss.backward()
        return loss

    return optimizer.step(closure), values(model)


@same_as_plain
def test_the_users_code_reads_and_resets_moments(on):
    model = Net()
    optimizer = on.shard(model, partial(optim.AdamW, eps=1e-3))
    scheduler = optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    on.train(model, optimizer, range(2))
    scheduler.step()
    first, second, _ = (layer.up.weight for layer in model.layers)
    seen = optimizer.state[first]["exp_avg_sq"].sqrt().mean(), int(optimizer.state[first]["step"])
    optimizer.state[first]["exp_avg"].zero_()
    del optimizer.state[second]
    return seen, on.train(model, optimizer, [2])


def bytes_of_state(rank):
    model = torch.nn.Linear(1024, 1024, bias=False, device=DEVICE)
    optimizer = Quantized(model.parameters())
    opt = shardopt.shard(model, optimizer=optimizer, stage=3, device=DEVICE)
    opt.backward(model(torch.ones(1024, device=DEVICE)).sum())
    opt.step()
    return optimizer.state[model.weight]["votes"].source.local().nbytes


def test_state_is_sharded_in_its_own_type():
    assert run(2, bytes_of_state) == [1024 * 1024 // 2] * 2


@pytest.mark.parametrize(
    ("kind", "rule"),
    [(optim.AdamW, "adamw"), (optim.Adam, "adam"), (optim.SGD, "sgd"), (AdamW, None)],
)
def test_kernels_go_by_the_class_and_not_by_its_name(kind, rule):
    model = Net().cpu()
    opt = shardopt.shard(model, optimizer=kind(model.parameters()), device="cpu")
    assert opt.param_groups[0].get("rule") == rule
