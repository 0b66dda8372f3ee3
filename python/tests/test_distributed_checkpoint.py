"""A run moves from FSDP2 and back, through `torch.distributed.checkpoint`."""

import pytest
import shardopt
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import run
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from toy import ADAM, Block, Toy, assert_close, toy_loss, train_plainly, weights


def toy():
    model = Toy()
    del model.spare
    return model


def go_on(_, kind, stage, folder, steps):
    """With no stage, it is FSDP2. All ranks have the same data."""
    model = toy()
    if stage is None:
        dist.init_process_group("gloo")
        for module in *model.blocks, model:
            fully_shard(module)
    optimizer = kind(model.parameters(), **ADAM)
    if stage is not None:
        shardopt.shard(model, optimizer=optimizer, stage=stage, units=[Block], device="cpu")

    def state():
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    if steps.start:
        dcp.load(loaded := state(), checkpoint_id=folder / str(steps.start))
        set_state_dict(
            model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
        )
    for step in steps:
        toy_loss(model, step, 0).backward()
        optimizer.step()
        optimizer.zero_grad()
    dcp.save(state(), checkpoint_id=folder / str(steps.stop))


@pytest.mark.parametrize(("kind", "stage"), [(torch.optim.AdamW, 3), (torch.optim.NAdam, 2)])
def test_a_run_comes_from_fsdp2_and_goes_back_on_other_ranks(kind, stage, tmp_path):
    for index, (ranks, own) in enumerate([(2, None), (3, stage), (2, stage), (3, None)]):
        run(ranks, go_on, kind, own, tmp_path, range(2 * index, 2 * index + 2))
    model = toy()
    train_plainly([kind(model.parameters(), **ADAM)], model, range(8), 1)
    got = {name: torch.empty_like(each) for name, each in model.named_parameters()}
    dcp.load({"model": got}, checkpoint_id=tmp_path / "8", no_dist=True)
    assert_close(got, weights(model))
