"""Checkpoints, and runs that are brought over from PyTorch and DeepSpeed."""

import os
import sys
from pathlib import Path

import pytest
import shardopt
import torch
from ranks import DEEPSPEED, outcomes, run
from toy import ADAM, Block, Toy, assert_close, masters, toy_loss, train, train_plainly, weights


def same_data(model, step, _):
    return toy_loss(model, step, 0)


def train_from(rank, folder, last, options):
    model = Toy()
    model.register_buffer("seen", torch.zeros((), dtype=torch.int64))
    opt = shardopt.shard(model, units=[Block], **ADAM, **options)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(opt, 10)
    if resumed := opt.resume(folder):
        scheduler.load_state_dict(resumed.state["scheduler"])
        assert resumed.state.get("rank") == (rank if rank < len(resumed.states) else None)
    for step in range(opt.step_count, last):
        train(opt, model, [step], same_data, scheduler)
        model.seen += 1
        opt.save(
            folder, {"scheduler": scheduler.state_dict(), "rank": rank}, keep=1, background=True
        )
    assert model.seen == last
    return masters(opt, model)


def test_a_run_resumes_on_other_ranks_at_another_stage(tmp_path):
    unbroken = run(2, train_from, tmp_path / "unbroken", 6, {"stage": 2})[0]
    run(2, train_from, tmp_path / "run", 3, {"stage": 2})
    assert_close(
        run(4, train_from, tmp_path / "run", 6, {"stage": 3, "offload": "cpu"})[0], unbroken, 0
    )


def save_a_function(rank, folder):
    shardopt.shard(Toy()).save(folder, {"call": os.getcwd} if rank else None)


def test_state_that_would_not_load_safely_is_refused_on_all_ranks(tmp_path):
    for error in outcomes(2, save_a_function, tmp_path):
        assert isinstance(error, shardopt.UsageError)
        assert "state must be made of" in str(error)
    assert not list(tmp_path.iterdir())


def groups_of(model):
    return [
        {
            "params": [each for each in model.parameters() if each.dim() == dim],
            "weight_decay": 0.1 * (dim - 1),
        }
        for dim in (2, 1)
    ]


def continue_adamw(rank, path):
    saved = torch.load(path, weights_only=True, mmap=True)
    model = Toy()
    model.load_state_dict(saved["model"])
    opt = shardopt.shard(model, stage=3, units=[Block], params=groups_of(model))
    opt.import_state_dict(saved["optimizer"])
    assert train(opt, model, range(3, 6))[-1].step == 6
    return masters(opt, model)


def test_a_run_of_adamw_goes_on_as_it_would_have(tmp_path):
    model = Toy()
    adamw = torch.optim.AdamW(groups_of(model), **ADAM)
    train_plainly([adamw], model, range(3), 2)
    torch.save({"model": model.state_dict(), "optimizer": adamw.state_dict()}, tmp_path / "run.pt")
    train_plainly([adamw], model, range(3, 6), 2)
    assert_close(run(2, continue_adamw, tmp_path / "run.pt")[0], weights(model))


def partly_frozen():
    model = Toy()
    del model.spare  # DeepSpeed decays a weight that has no gradient, and PyTorch does not.
    model.blocks[0].up.requires_grad_(False)
    return model


def train_with_deepspeed(rank, stage, folder):
    sys.path.append(DEEPSPEED)
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would be compiled.
    model = partly_frozen()
    groups = [
        group | {"params": [each for each in group["params"] if each.requires_grad]}
        for group in groups_of(model)
    ]
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "zero_optimization": {
            "stage": stage,
            "sub_group_size": 2000,
            "reduce_bucket_size": 10000,
            "stage3_prefetch_bucket_size": 10000,
        },
        "gradient_clipping": 0,
        "zero_allow_untested_optimizer": True,
    }
    engine, *_ = deepspeed.initialize(
        model=model, optimizer=torch.optim.AdamW(groups, **ADAM), config=config
    )
    for step in range(6):
        if step == 3:
            engine.save_checkpoint(folder, client_state={"epoch": 7})
        engine.backward(toy_loss(engine, step, rank))
        engine.step()
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return weights(model)


def continue_deepspeed(rank, folder):
    model = partly_frozen()
    for param in model.parameters():
        param.data.zero_()
    opt = shardopt.shard(model, stage=3, units=[Block], params=groups_of(model), **ADAM)
    assert opt.import_deepspeed(folder)["epoch"] == 7
    for step in range(3, 6):
        opt.backward(sum(toy_loss(model, step, each) for each in range(3)) / 3)
        opt.step()
    return masters(opt, model)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_a_run_of_deepspeed_goes_on_as_it_would_have(stage, tmp_path):
    wanted = run(3, train_with_deepspeed, stage, tmp_path)[0]
    assert_close(run(2, continue_deepspeed, tmp_path)[0], wanted)

    opt = shardopt.shard(torch.nn.Linear(2, 2), device="cpu")
    with pytest.raises(shardopt.FileError, match="another model"):
        opt.import_deepspeed(tmp_path)
    next(tmp_path.glob("*/*rank_2*optim_states.pt")).unlink()
    with pytest.raises(shardopt.FileError, match="saved by 3 ranks"):
        opt.import_deepspeed(tmp_path)


def test_an_object_of_an_unknown_class_is_not_unpickled(tmp_path):
    torch.save(
        {"optimizer_state_dict": Path()}, tmp_path / "zero_pp_rank_0_mp_rank_00_optim_states.pt"
    )
    with pytest.raises(shardopt.FileError, match=r"class pathlib.*not safe"):
        shardopt.shard(Toy(), device="cpu").import_deepspeed(tmp_path)
