"""Beside `parallelize_module`. The reference is the whole model in one process."""

import copy
import functools

import pytest
import shardopt
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import DEVICE, outcomes, run
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from toy import ADAM, WIDTH, assert_close, masters, weights

BATCH, CLIP = 4, 0.05


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 2 * WIDTH)
        self.down = nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Net(nn.Module):
    """No mesh divides its 51 words evenly."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(51, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.head = nn.Linear(WIDTH, 51)

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def loss_of(model, step, rows=slice(None), device="cpu"):
    tokens = torch.randint(51, (BATCH, 8), generator=torch.Generator().manual_seed(step))
    tokens = tokens[rows].to(device)
    loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.roll(1, 1).flatten())
    return loss + 0.01 * whole(model.blocks[0].down.weight.square().sum())


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


@functools.cache
def plain(steps, clip=CLIP):
    model, norms = Net(), []
    optimizer = torch.optim.AdamW(model.parameters(), **ADAM)
    for step in range(steps):
        loss_of(model, step).backward()
        norms.append(float(nn.utils.clip_grad_norm_(model.parameters(), clip)))
        optimizer.step()
        optimizer.zero_grad()
    return weights(model), norms


def parallel(shape, sequence=False, device=None):
    """With `sequence`, every parameter is a DTensor, and the norms' gradients are partial sums."""
    if not dist.is_initialized():
        dist.init_process_group("cpu:gloo,cuda:nccl" if DEVICE == "cuda" else "gloo")
    dist.group.WORLD.bound_device_id = None  # The simulator cannot split a communicator.
    mesh = init_device_mesh(DEVICE, shape, mesh_dim_names=("dp", "tp"))
    between = Shard(1) if sequence else Replicate()
    plan = {
        "embed": RowwiseParallel(input_layouts=Replicate(), output_layouts=between),
        "blocks.*.up": ColwiseParallel(input_layouts=between),
        "blocks.*.down": RowwiseParallel(output_layouts=between),
        "head": ColwiseParallel(input_layouts=between, output_layouts=Replicate()),
    }
    plan |= {"blocks.*.norm": SequenceParallel(use_local_output=True)} if sequence else {}
    with torch.device(device or "cpu"):
        model = parallelize_module(Net().to(device or DEVICE), mesh["tp"], plan)
    share = BATCH // shape[0]
    first = share * mesh["dp"].get_local_rank()
    rows = slice(first, first + share)
    return model, mesh, functools.partial(loss_of, model, rows=rows, device=DEVICE)


def train(opt, loss, steps):
    results = []
    for step in steps:
        opt.backward(loss(step))
        results.append(opt.step())
    return results


def every_stage(_):
    for stage in range(4):
        model, mesh, loss = parallel((2, 2), sequence=stage % 2 == 1)
        group = mesh["dp"].get_group() if stage == 2 else None
        opt = shardopt.shard(
            model, stage=stage, units=[Block], group=group, max_grad_norm=CLIP, **ADAM
        )
        assert (opt.world_size, opt.rank) == (2, mesh["dp"].get_local_rank())
        norms = [each.grad_norm for each in train(opt, loss, range(3))]
        wanted, wanted_norms = plain(3)
        assert norms == pytest.approx(wanted_norms, rel=1e-5)
        assert_close(masters(opt, model), wanted)
        assert_close({name: whole(each) for name, each in model.state_dict().items()}, wanted)

        opt.backward(loss(3))
        if mesh["tp"].get_local_rank() == 1:
            model.head.weight.grad.to_local().fill_(torch.inf)
        else:
            model.head.weight.grad.to_local().fill_(0)
        assert not opt.step().applied
        assert_close(masters(opt, model), wanted)


def test_two_by_two_ranks_match_the_whole_model_and_skip_together():
    run(4, every_stage)


def habits(_):
    model, _, loss = parallel((2, 2), sequence=True)
    optimizer = torch.optim.AdamW(model.parameters(), **ADAM)
    opt = shardopt.shard(model, stage=3, units=[Block], optimizer=optimizer)
    norms = []
    for step in range(3):
        loss(step).backward()
        norms.append(float(whole(nn.utils.clip_grad_norm_(model.parameters(), CLIP))))
        optimizer.step()
        optimizer.zero_grad()
    wanted, wanted_norms = plain(3)
    assert norms == pytest.approx(wanted_norms, rel=1e-5)
    assert_close(
        {name: whole(each) for name, each in copy.deepcopy(model).named_parameters()}, wanted
    )

    weight = model.blocks[1].down.weight
    assert (weight.shape, weight.placements) == ((WIDTH, 2 * WIDTH), (Shard(1),))
    assert_close(whole(optimizer.state[weight]["exp_avg"]), opt.moment(weight, "exp_avg"), 0)
    weight.data.mul_(2)
    assert_close(opt.master_weight(weight), 2 * wanted["blocks.1.down.weight"])
    opt.set_weight(weight, wanted["blocks.1.down.weight"])
    model.blocks[1].register_forward_pre_hook(
        lambda *_: weight.data.clamp_(max=0.01) is None or None
    )
    with torch.no_grad():
        loss(0)
    assert_close(whole(weight), wanted["blocks.1.down.weight"].clamp(max=0.01), 0)


def test_dtensors_keep_pytorchs_habits():
    run(4, habits)


def leg(_, shape, folder, steps, by_dcp):
    """It resumes from an earlier leg's checkpoint, and leaves one."""
    model, _, loss = parallel(shape, device="meta" if steps.start and not by_dcp else None)
    opt = shardopt.shard(model, stage=3, units=[Block], max_grad_norm=CLIP, **ADAM)

    def state():
        return dict(zip(("model", "optimizer"), get_state_dict(model, opt), strict=True))

    if steps.start and by_dcp:
        dcp.load(loaded := state(), checkpoint_id=folder / str(steps.start))
        set_state_dict(
            model, opt, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
        )
    elif steps.start:
        assert opt.resume(folder).step == steps.start
    train(opt, loss, steps)
    assert_close(masters(opt, model), plain(steps.stop)[0])
    dcp.save(state(), checkpoint_id=folder / str(steps.stop)) if by_dcp else opt.save(folder)


@pytest.mark.parametrize("by_dcp", [False, True])
def test_a_checkpoint_resumes_on_another_mesh(tmp_path, by_dcp):
    for step, shape in enumerate([(2, 2), (1, 3), (2, 1), (1, 2)]):
        run(shape[0] * shape[1], leg, shape, tmp_path, range(step, step + 1), by_dcp)
    if not by_dcp:
        run(1, without_a_mesh, tmp_path)


def without_a_mesh(_, folder):
    opt = shardopt.shard(model := Net(), max_grad_norm=CLIP, **ADAM)
    opt.resume(folder)
    train(opt, functools.partial(loss_of, model, device=DEVICE), [4])
    assert_close(masters(opt, model), plain(5)[0])


class Tracker(nn.Module):
    def __init__(self, place):
        super().__init__()
        self.place = place

    def get_extra_state(self):
        return self.place

    def set_extra_state(self, place):
        self.place = place


def own_states(rank, folder):
    def sharded(shape, place):
        model, _, _ = parallel(shape)
        model.tracker = Tracker(place)
        return model, shardopt.shard(model)

    sharded((2, 2), rank)[1].save(folder, state={"seed": rank, "epoch": 7})
    model, opt = sharded((2, 2), None)
    assert (opt.resume(folder).state["seed"], model.tracker.place) == (rank, rank)
    added = {"epoch": 7}  # The first part had the ranks 0 and 2.
    wanted = [added | {"seed": 0}, added | {"seed": 2}, added, added]
    assert sharded((4, 1), None)[1].resume(folder).state == wanted[rank]


def test_each_rank_gets_its_own_state_back_and_no_other_ranks(tmp_path):
    run(4, own_states, tmp_path)


def refusals(_):
    model, _, loss = parallel((1, 2))
    for options, message in [
        ({"rule": "muon"}, "muon cannot update in slices"),
        ({"optimizer": torch.optim.Adafactor(model.parameters())}, "Adafactor cannot update"),
        ({"group": dist.group.WORLD}, "several ranks of the DTensors' mesh"),
    ]:
        with pytest.raises(shardopt.UsageError, match=message):
            shardopt.shard(model, **options)
    other, _, other_loss = parallel((1, 2))
    shardopt.shard(other, units=[Block])
    other.blocks[0].up.register_forward_pre_hook(
        lambda up, _: up.weight.to_local().zero_() is None or None
    )
    with torch.no_grad(), pytest.raises(shardopt.UsageError, match="or its local tensor"):
        other_loss(0)
    model.blocks[0].norm.bias.data += dist.get_rank()
    train(shardopt.shard(model), loss, range(1))


def test_what_would_give_another_result_is_refused():
    for error in outcomes(2, refusals):
        assert "'blocks.0.norm.bias' is replicated, but" in str(error)
