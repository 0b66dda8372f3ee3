"""Any rank may read and save alone, wherever the others are."""

import time

import pytest
import safetensors.torch
import shardopt
import torch
import torch.distributed as dist
from ranks import cpu_only, outcomes, run
from toy import ADAM, Block, Toy, assert_close, masters, train, train_plainly, weights

RANKS = 3


def optimizer_of(kind, model):
    return kind(model.parameters(), **ADAM)


def sharded(kind, stage):
    model = Toy()
    given = optimizer_of(kind, model)
    return model, shardopt.shard(model, optimizer=given, stage=stage, units=[Block], device="cpu")


def plain(kind, steps):
    model = Toy()
    optimizer = optimizer_of(kind, model)
    train_plainly([optimizer], model, range(steps), RANKS)
    return model, optimizer


def act_alone(rank, kind, stage, actor, others, folder):
    model, opt = sharded(kind, stage)
    train(opt, model, range(2))
    if rank == actor:
        torch.save(model.state_dict(), folder / "model.pt")
        torch.save(opt.state_dict(), folder / "optimizer.pt")
        weight = model.blocks[0].up.weight
        torch.save([(2 * weight.detach()).sum(), weight.detach().norm()], folder / "numbers.pt")
        opt.export(folder / "model.safetensors")
        opt.save(folder / "run", state={"epoch": 7})
    if others == "wait":
        dist.barrier()
    if others == "go on":
        with torch.no_grad():
            model.spare.bias.add_(1)
        train(opt, model, [2])


def resume(_, kind, folder):
    model, opt = sharded(kind, 2)
    assert opt.resume(folder / "run").state == {"epoch": 7}
    train(opt, model, [2])
    return masters(opt, model)


@pytest.mark.parametrize(
    ("kind", "stage", "actor", "others", "shared_memory"),
    [
        (torch.optim.AdamW, 3, 0, "go on", "1"),
        (torch.optim.AdamW, 1, 2, "wait", "0"),
        (torch.optim.AdamW, 2, 0, "end", "1"),
        (torch.optim.NAdam, 3, 1, "go on", "0"),
        (torch.optim.NAdam, 2, 0, "end", "0"),
    ],
)
def test_one_rank_reads_and_saves_the_last_step(
    kind, stage, actor, others, shared_memory, tmp_path
):
    variables = {"SHARDOPT_SHARED_MEMORY": shared_memory}
    run(RANKS, act_alone, kind, stage, actor, others, tmp_path, variables=variables)

    model, optimizer = plain(kind, 2)
    assert_close(torch.load(tmp_path / "model.pt"), model.state_dict())
    assert_close(torch.load(tmp_path / "optimizer.pt")["state"], optimizer.state_dict()["state"])
    weight = model.blocks[0].up.weight.detach()
    assert_close(torch.load(tmp_path / "numbers.pt"), [2 * weight.sum(), weight.norm()], 1e-4)
    assert_close(safetensors.torch.load_file(tmp_path / "model.safetensors"), weights(model))
    assert_close(run(RANKS, resume, kind, tmp_path)[0], weights(plain(kind, 3)[0]))


def come_late(rank, folder):
    model, opt = sharded(torch.optim.AdamW, 3)
    scaled = model.spare.bias.detach() * torch.tensor(rank + 1)
    time.sleep(2 * rank)
    opt.save(folder, state=rank)
    return scaled.tolist(), opt.resume(folder).states


def test_a_late_rank_keeps_its_own_state_and_its_own_numbers(tmp_path):
    for rank, (scaled, states) in enumerate(run(2, come_late, tmp_path)):
        assert scaled == (Toy().spare.bias * (rank + 1)).tolist()
        assert states == [0, 1]


def write_alone(rank):
    model, opt = sharded(torch.optim.AdamW, 3)
    if rank == 0:
        model.spare.bias.data.zero_()
    train(opt, model, [0])


def test_a_write_on_one_rank_is_still_named():
    for error in outcomes(2, write_alone):
        assert isinstance(error, shardopt.GroupError)
        assert "rank 0 called write(spare.bias)" in str(error)


def end_early(rank):
    sharded(torch.optim.AdamW, 3)
    if rank == 0:
        dist.barrier()


@cpu_only
def test_a_rank_that_stays_for_the_others_does_not_hold_up_their_own_collectives():
    assert isinstance(outcomes(2, end_early)[0], RuntimeError)
