"""No hang, no half-present tensor, and nothing that is silently without effect."""

import copy
import gc
import os
import signal
import threading
import time
import weakref

import pytest
import shardopt
import torch
from ranks import DEVICE, anonymous_bytes, outcomes, run
from toy import ADAM, Block, Toy, assert_close, masters, toy_loss, train, weights


def sharded(**options):
    model = Toy()
    return model, shardopt.shard(
        model, **{"stage": 3, "units": [Block], "device": "cpu"} | ADAM | options
    )


def test_fp16_refuses_a_loss_that_was_not_scaled():
    model, opt = sharded(precision="fp16")
    toy_loss(model, 0, 0).backward()
    with pytest.raises(shardopt.UsageError, match=r"opt\.backward"):
        opt.step()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stage": 4}, "stage"),
        ({"precision": "half"}, "precision"),
        ({"offload": "nvme"}, "offload"),
        ({"offload": "disk"}, "needs offload_path"),
        ({"offload_path": "scratch"}, "uses no disk"),
        ({"gather": "int4"}, "gather"),
        ({"gather": "int8", "precision": "bf16"}, "needs stage 3"),
        ({"rule": "lamb"}, "rule"),
        ({"lr": -1}, "lr=-1"),
        ({"momentum": 0.9}, "momentum"),
        ({"units": ["layers.*"]}, "no module like"),
        ({"params": [torch.nn.Parameter(torch.ones(1))]}, "no parameter of the model"),
        ({"ema": {"decya": 0.9}}, "decya"),
    ],
)
def test_a_bad_argument_leaves_the_model_as_it_was(options, message):
    model = Toy()
    with pytest.raises(shardopt.UsageError, match=message):
        shardopt.shard(model, **options)
    assert_close(weights(model), weights(Toy()), 0)


def test_training_goes_on_after_an_exception_in_either_pass():
    def fail(*_):
        raise ZeroDivisionError

    model, opt = sharded()
    for register in (
        model.blocks[1].up.register_forward_hook,
        model.blocks[1].register_full_backward_hook,
    ):
        with register(fail), pytest.raises(ZeroDivisionError):
            opt.backward(toy_loss(model, 5, 0))
        opt.zero_grad()
    train(opt, model, range(2))
    other, other_opt = sharded()
    train(other_opt, other, range(2))
    assert_close(masters(opt, model), masters(other_opt, other), 0)


def use_gathered(rank):
    model, opt = sharded()
    with opt.gathered():
        if rank == 0:
            assert_close(toy_loss(model, 0, 0), toy_loss(Toy(), 0, 0), 0)
            model.load_state_dict(copy.deepcopy(model).state_dict())
            model.spare.bias.data.fill_(7)
    assert opt.master_weight("spare.bias").tolist() == [7] * 3
    state = model.state_dict()
    assert_close(state["blocks.2.up.weight"], Toy().blocks[2].up.weight.detach(), 0)
    assert state["head.weight"] is state["embed.weight"]
    assert train(opt, model, [0])[0].applied


def test_a_gathered_model_is_an_ordinary_one():
    run(2, use_gathered)


def stop_one_rank(rank, how, folder):
    model, opt = sharded()
    train(opt, model, [0])
    if rank == 1:
        if how == "raise":
            raise ValueError("bad batch")
        if how == "interrupt":
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(60)
        if how == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if how == "resume":
            opt.resume(folder)
        return
    train(opt, model, [1])


@pytest.mark.parametrize("shared_memory", ["1", "0"])
@pytest.mark.parametrize(
    ("how", "cause"),
    [
        ("raise", "ValueError: bad batch"),
        ("interrupt", "KeyboardInterrupt"),
        ("kill", "lost rank 1"),
        ("return", "has returned"),
        ("resume", "resume"),
    ],
)
def test_what_stops_one_rank_ends_the_others_with_its_cause(how, cause, shared_memory, tmp_path):
    ends = outcomes(
        3, stop_one_rank, how, tmp_path, variables={"SHARDOPT_SHARED_MEMORY": shared_memory}
    )
    for error in (ends[0], ends[2]):
        assert isinstance(error, shardopt.GroupError)
        assert "rank 1" in str(error)
        assert cause in str(error)


def interrupt_a_wait(rank, folder):
    """The timer needs the GIL, and rank 1 does not come before rank 0 has left its wait."""
    _, opt = sharded()
    if rank == 0:
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            opt.step()
        finally:
            (folder / "left").touch()
    while not (folder / "left").exists():
        time.sleep(0.01)
    opt.step()


def test_a_wait_releases_the_gil_and_ends_on_ctrl_c(tmp_path):
    first, second = outcomes(2, interrupt_a_wait, tmp_path)
    assert isinstance(first, KeyboardInterrupt)
    assert isinstance(second, shardopt.GroupError)
    assert "KeyboardInterrupt" in str(second)


def shard_differently(rank):
    sharded(stage=2 + rank)


def test_ranks_that_differ_are_named():
    for error in outcomes(2, shard_differently):
        assert isinstance(error, shardopt.Error)
        assert "rank 1 has Optimizer<Stage3" in str(error)


def drop_models(rank):
    """Each rank's collector runs at another time."""
    gc.disable()
    used = []
    for turn in range(6):
        model = torch.nn.Linear(2048, 2048)
        opt = shardopt.shard(model, stage=3)
        opt.backward(model(torch.ones(2048)).sum())
        assert opt.step().applied
        planned = opt.memory().device_bytes
        used.append(anonymous_bytes())
        alive = weakref.ref(model)
        del model, opt
        if turn % 2 == rank:
            gc.collect()
            assert alive() is None
    return used[-1] - used[3], planned


def test_a_model_that_is_dropped_is_freed():
    for growth, planned in run(2, drop_models):
        assert growth < planned / 2


@pytest.mark.skipif(DEVICE != "cpu", reason="A GPU keeps them")
def test_at_stage_3_the_sums_are_freed_when_the_gradients_are():
    model = torch.nn.Linear(4096, 4096, bias=False)
    optimizer = torch.optim.AdamW(model.parameters())
    shardopt.shard(model, stage=3, optimizer=optimizer)
    for zero_grad in (optimizer.zero_grad, model.zero_grad):
        model(torch.ones(4096)).sum().backward()
        optimizer.step()
        before = anonymous_bytes()
        zero_grad()
        assert before - anonymous_bytes() > 0.9 * 4 * 4096 * 4096


def test_a_state_dict_is_current_while_tensors_of_earlier_ones_are_held():
    model, opt = sharded()
    held = []
    for step in range(40):
        train(opt, model, [step])
        held.append(model.state_dict()["embed.weight"])
        assert_close(held[-1], opt.master_weight("embed.weight"), 0)


def test_a_plain_step_opens_each_unit_once_for_each_pass(monkeypatch):
    model, opt = sharded()
    train(opt, model, [0])
    opened, original = [], shardopt._native.Optimizer.open

    def noting(engine, unit, backward, *rest):
        opened.append((unit, backward))
        return original(engine, unit, backward, *rest)

    monkeypatch.setattr(shardopt._native.Optimizer, "open", noting)
    train(opt, model, [1])
    assert sorted(opened) == [
        (unit, way) for unit in range(len(opt.units)) for way in (False, True)
    ]
