"""Runs the same user code in plain PyTorch and sharded, and compares what it returns.

The code gets one of the two classes here as `on`. It trains with an optimizer of its own.
"""

import contextlib

import shardopt
import torch
import torch.distributed as dist
from ranks import DEVICE, run
from shardopt import _direct
from torch import nn
from torch.utils._pytree import tree_map_only

AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}
WIDTH = 12


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 41)
        self.down = nn.Linear(41, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Net(nn.Module):
    def __init__(self, layer=Layer, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.first = nn.Linear(WIDTH, WIDTH)
        self.layers = nn.ModuleList(layer() for _ in range(3))
        self.head = nn.Linear(WIDTH, 3)
        self.to(DEVICE)

    def forward(self, x):
        x = self.first(x)
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


def sgd(params):
    return torch.optim.SGD(params, lr=0.05, momentum=0.5)


def adamw(params):
    return torch.optim.AdamW(params, lr=0.01, eps=1e-3)


class Side:
    def __init__(self, rank, folder, precision):
        self.rank, self.folder, self.precision = rank, folder, precision

    def batch(self, step):
        random = torch.Generator().manual_seed(100 * step + self.rank)
        return torch.randn(5, WIDTH, generator=random).to(DEVICE)

    def loss(self, model, step):
        return model(self.batch(step)).float().sub(1).square().mean()

    def train(self, model, optimizer, steps=range(3)):
        for step in steps:
            self.loss(model, step).backward()
            optimizer.step()
            optimizer.zero_grad()
        return values(model)


class Plain(Side):
    """Does what DDP does, by hand, since DDP cannot follow a model that changes."""

    def shard(self, model, make=sgd, params=None, **_):
        self.model, self.is_due, self.is_syncing = model, False, True
        model.no_sync = self.no_sync
        model.register_forward_pre_hook(self.before_forward)
        if self.precision in AUTOCAST:
            model.forward = torch.autocast(DEVICE, AUTOCAST[self.precision])(model.forward)
        self.hooked = set()
        return make(params or model.parameters())

    def before_forward(self, model, _):
        for buffer in model.buffers() if self.is_syncing else ():
            shared = buffer.cpu().clone()
            dist.broadcast(shared, 0)
            buffer.data.copy_(shared)
        for param in set(model.parameters()) - self.hooked:
            if param.requires_grad and param.is_leaf and isinstance(param, nn.Parameter):
                self.hooked.add(param)
                param.register_post_accumulate_grad_hook(lambda _: self.average_later(model))

    def average_later(self, model):
        def average():
            self.is_due = False
            params = list(model.parameters())
            users = torch.tensor([int(each.grad is not None) for each in params])
            dist.all_reduce(users)
            used = [each for each, count in zip(params, users, strict=True) if count]
            own = [torch.zeros_like(each) if each.grad is None else each.grad for each in used]
            total = torch.cat([each.to_dense().flatten().float() for each in own]).cpu()
            dist.all_reduce(total)
            for param, part in zip(used, total.split([each.numel() for each in used]), strict=True):
                param.grad = (part.view_as(param) / dist.get_world_size()).to(param)

        if self.is_syncing and not self.is_due:
            self.is_due = True
            torch.autograd.Variable._execution_engine.queue_callback(average)

    @contextlib.contextmanager
    def no_sync(self):
        self.is_syncing = False
        yield
        self.is_syncing = True

    def gathered(self):
        return contextlib.nullcontext()

    def save(self, optimizer):
        torch.save([self.model.state_dict(), optimizer.state_dict()], self.folder / str(self.rank))

    def resume(self, optimizer):
        weights, state = torch.load(self.folder / str(self.rank))
        self.model.load_state_dict(weights)
        optimizer.load_state_dict(state)


class Sharded(Side):
    def __init__(self, rank, folder, precision, options):
        super().__init__(rank, folder, precision)
        self.options, self.saves = options, 0

    def shard(self, model, make=sgd, params=None, **options):
        optimizer = make(params or model.parameters())
        units = {"units": ["layers.*"]} if hasattr(model, "layers") else {}
        self.opt = shardopt.shard(
            model,
            optimizer=optimizer,
            precision=self.precision,
            device=DEVICE,
            timeout=60,
            **units | self.options | options,
        )
        return optimizer

    def gathered(self):
        return self.opt.gathered()

    def save(self, _):
        self.saves += 1
        self.opt.save(self.folder / str(self.options) / str(self.saves))

    def resume(self, _):
        self.opt.resume(self.folder / str(self.options) / str(self.saves))


def values(model):
    return ordinary(dict(model.state_dict()))


def ordinary(figures):
    def copied(tensor):
        return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())

    return tree_map_only(torch.Tensor, copied, figures)


STAGES = ({"stage": 1}, {"stage": 2, "offload": "cpu"}, {"stage": 3})


def compare(rank, code, folder, precision, tolerance, settings, arguments):
    if DEVICE == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    wanted = ordinary(code(Plain(rank, folder, precision), *arguments))
    assert wanted is not None
    for options in settings:
        # Both ways of a gradient meet every habit.
        _direct.LEAST_ELEMENTS = 0 if options["stage"] % 2 else 1 << 18
        got = ordinary(code(Sharded(rank, folder, precision, options), *arguments))
        torch.testing.assert_close(
            got,
            wanted,
            rtol=tolerance,
            atol=tolerance,
            equal_nan=True,
            msg=lambda text, options=options: f"{options}: {text}",
        )


def same_as_plain(code=None, *, precision="fp32", tolerance=1e-5, settings=STAGES, cases=((),)):
    """Makes a test of user code, which runs on two ranks with each of `cases` as its arguments."""
    if code is None:
        options = {"precision": precision, "tolerance": tolerance, "settings": settings}
        return lambda code: same_as_plain(code, cases=cases, **options)

    def test(tmp_path):
        run(2, _compare_named, code.__module__, code.__name__, tmp_path)

    def on_rank(rank, folder):
        for index, arguments in enumerate(cases):
            own = folder / str(index)
            own.mkdir(exist_ok=True)
            try:
                compare(rank, code, own, precision, tolerance, settings, arguments)
            except Exception as error:
                error.add_note(f"with the arguments {arguments}")
                raise

    test.on_rank = on_rank
    return test


def _compare_named(rank, module, name, folder):
    getattr(__import__(module), name).on_rank(rank, folder)
