"""The ways in which scripts for accelerate reach DeepSpeed."""

import os

import accelerate
import pytest
import shardopt
import torch
from accelerate.utils.deepspeed import DummyOptim, DummyScheduler
from ranks import outcomes, run
from shardopt.accelerate import Accelerator
from test_offload import in_8_bits
from test_training import plain_toy
from toy import ADAM, Block, Toy, assert_close, masters, toy_loss, train, train_plainly, weights

CONFIG = {
    "zero_optimization": {"stage": 3},
    "gradient_clipping": 0.5,
    "train_micro_batch_size_per_gpu": "auto",
    "optimizer": {"type": "AdamW", "params": ADAM | {"lr": "auto"}},
}


def train_with(accelerator, model, optimizer, scheduler=None):
    for step in range(4):
        accelerator.backward(toy_loss(model, step, accelerator.process_index))
        optimizer.step()
        if scheduler:
            scheduler.step()
        optimizer.zero_grad()
    return accelerator.get_state_dict(model)


def train_with_plugin(rank):
    accelerator = Accelerator(
        deepspeed_plugin=accelerate.DeepSpeedPlugin(zero_stage=3, gradient_clipping=0.5)
    )
    model = Toy()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), **ADAM))
    by_stage = [shardopt.shard(Toy(), stage=stage).memory().device_bytes for stage in range(4)]
    assert by_stage.index(optimizer.sharded.memory().device_bytes) == 3
    return train_with(accelerator, model, optimizer)


def test_a_plugin_gives_the_stage_and_the_clipping():
    got = run(2, train_with_plugin)[0]
    del got["head.weight"]
    assert_close(dict(got), plain_toy(4, 2, clip=0.5)[0])


def train_with_dummies(rank):
    warm_up = {"warmup_max_lr": "auto", "warmup_num_steps": "auto", "warmup_type": "linear"}
    accelerator = Accelerator(
        config=CONFIG | {"scheduler": {"type": "WarmupLR", "params": warm_up}}
    )
    model = Toy()
    optimizer = DummyOptim(model.parameters(), lr=0.01)
    scheduler = DummyScheduler(optimizer, warmup_num_steps=4)
    return train_with(accelerator, *accelerator.prepare(model, optimizer, scheduler))


def test_the_config_may_have_the_optimizer_and_the_scheduler():
    model = Toy()
    adamw = torch.optim.AdamW(model.parameters(), **ADAM | {"lr": 0.01})
    # DeepSpeed takes the first rate twice.
    scheduler = torch.optim.lr_scheduler.LambdaLR(adamw, lambda step: max(0, step - 1) / 4)
    train_plainly([adamw], model, range(4), 2, clip=0.5, scheduler=scheduler)
    assert_close(run(2, train_with_dummies)[0], model.state_dict())


def train_lean_and_hybrid(rank, through_accelerate):
    model = Toy()
    if through_accelerate:
        config = CONFIG | {"zero_optimization": {"stage": 3, "zero_hpz_partition_size": 2}}
        accelerator = Accelerator(mixed_precision="bf16", config=config, lean=True, units=[Block])
        optimizer = DummyOptim(model.parameters(), lr=ADAM["lr"])
        return dict(train_with(accelerator, *accelerator.prepare(model, optimizer)))
    opt = shardopt.shard(
        model,
        stage=3,
        precision="bf16-lean",
        shard_size=2,
        max_grad_norm=0.5,
        units=[Block],
        **ADAM,
    )
    train(opt, model, range(4))
    return dict(model.state_dict())


def test_lean_and_a_partition_size_reach_the_optimizer():
    assert_close(run(4, train_lean_and_hybrid, True)[0], run(4, train_lean_and_hybrid, False)[0], 0)


def contradict_the_config(rank):
    model = Toy()
    Accelerator(config=CONFIG).prepare(model, torch.optim.AdamW(model.parameters()))


def test_an_optimizer_that_contradicts_the_config_is_refused():
    for error in outcomes(2, contradict_the_config):
        assert isinstance(error, shardopt.UsageError)
        assert "eps" in str(error)


def train_two(rank):
    accelerator = Accelerator(stage=3, units=[Block])
    models = [Toy(), Toy()]
    given = [
        torch.optim.AdamW(models[0].parameters(), **ADAM),
        torch.optim.SGD(models[1].parameters(), 0.1),
    ]
    _, _, *optimizers = accelerator.prepare(*models, *given)
    for step in range(3):
        accelerator.backward(sum(toy_loss(model, step, rank) for model in models))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return [masters(each.sharded, model) for each, model in zip(optimizers, models, strict=True)]


def test_one_loss_may_train_two_models_with_an_optimizer_each():
    second = Toy()
    train_plainly([torch.optim.SGD(second.parameters(), 0.1)], second, range(3), 2)
    assert_close(run(2, train_two)[0], [plain_toy(3, 2)[0], weights(second)])


def train_in_bf16(rank, is_ours, prepares_optimizer):
    kind = Accelerator if is_ours else accelerate.Accelerator
    accelerator = kind(mixed_precision="bf16", cpu=True)
    model = Toy()
    del model.spare
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    if prepares_optimizer:
        model, optimizer = accelerator.prepare(model, optimizer)
    else:
        model = accelerator.prepare(model)
    accelerator.backward(toy_loss(model, 0, rank))
    norm = accelerator.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()
    return norm, dict(accelerator.get_state_dict(model))


@pytest.mark.parametrize("prepares_optimizer", [True, False])
def test_with_no_config_it_gives_what_the_original_gives(prepares_optimizer):
    got, wanted = (run(2, train_in_bf16, each, prepares_optimizer) for each in (True, False))
    assert_close(got, wanted, 1e-6)


def shard_by_config(rank):
    model = Toy()
    with pytest.raises(shardopt.UsageError, match=r"max_grad_norm has no value.*Pass it"):
        shardopt.shard(model, config=CONFIG | {"gradient_clipping": "auto"})
    opt = shardopt.shard(model, config=CONFIG, lr=ADAM["lr"])
    train(opt, model, range(4))
    return masters(opt, model)


def test_shard_reads_a_config_too():
    assert_close(run(2, shard_by_config)[0], plain_toy(4, 2, clip=0.5)[0])


def first_batch_under_srun(rank, machines):
    size = os.environ.pop("WORLD_SIZE")
    for name in "RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR":
        del os.environ[name]
    os.environ.update(SLURM_STEP_NUM_TASKS=size, SLURM_STEP_NUM_NODES=str(machines))
    os.environ.update(dict.fromkeys(("SLURM_PROCID", "SLURM_LOCALID"), str(rank)))
    loader = Accelerator().prepare(torch.utils.data.DataLoader(range(8), 2))
    return next(iter(loader)).tolist(), os.environ["LOCAL_RANK"]


def test_the_ranks_of_srun_get_their_own_batches_or_hear_what_is_missing():
    assert run(2, first_batch_under_srun, 1) == [([0, 1], "0"), ([2, 3], "1")]
    for error in outcomes(2, first_batch_under_srun, 2):
        assert "MASTER_ADDR is not set" in str(error)


def running_mean(rank, kind, broadcast_buffers):
    handler = accelerate.DistributedDataParallelKwargs(broadcast_buffers=broadcast_buffers)
    accelerator = kind(cpu=True, kwargs_handlers=[handler])
    norm = torch.nn.BatchNorm1d(2)
    model, optimizer = accelerator.prepare(norm, torch.optim.SGD(norm.parameters(), 0.1))
    for _ in range(3):
        accelerator.backward(model(torch.eye(2) + rank).square().sum())
        mean = norm.running_mean.clone()
        optimizer.step()
    return mean


@pytest.mark.parametrize("broadcast_buffers", [False, True])
def test_buffers_follow_rank_0_only_if_ddps_would(broadcast_buffers):
    kinds = Accelerator, accelerate.Accelerator
    assert_close(*(run(2, running_mean, kind, broadcast_buffers) for kind in kinds))


def run_reference(_):
    zero = {"stage": 3, "zero_quantized_weights": True}
    accelerator = Accelerator(config={"zero_optimization": zero})
    torch.manual_seed(0)
    reference, x = torch.nn.Linear(64, 9, bias=False).bfloat16(), torch.randn(2, 64).bfloat16()
    wanted = x @ in_8_bits(reference.weight).T
    assert_close(accelerator.prepare(reference.requires_grad_(False))(x), wanted, 0)


def test_a_model_with_no_optimizer_is_gathered_as_the_config_says():
    run(2, run_reference)
