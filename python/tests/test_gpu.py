"""What only a GPU has. `tools/run gpu python` runs it, on a real one or on the simulator."""

import contextlib
import ctypes
import gc
import os
import sys
import threading
import time

import pytest
import shardopt
import torch
import torch.distributed as dist
from commands import output_of, torchrun
from ranks import DEVICE, outcomes, run
from test_training import plain_toy
from torch import nn
from toy import (
    ADAM,
    Block,
    Toy,
    assert_close,
    masters,
    tokens,
    toy_loss,
    train,
    train_plainly,
    weights,
)

pytestmark = pytest.mark.skipif(DEVICE != "cuda", reason="it needs a GPU or the simulator")
simulated = pytest.mark.skipif("GPUSIM_FOLDER" not in os.environ, reason="it counts")
POLICIES = [(0, "none"), (0, "cpu"), (1, "none"), (1, "cpu"), (2, "none"), (2, "cpu")]
POLICIES += [(3, "none"), (3, "cpu"), (3, "cpu-all")]
#: As in the simulator's counts.hpp.
COUNTS = """kernel_bytes device_copy_bytes host_copy_bytes fill_bytes launches host_syncs
    most_blocks kernel_loads possible_deadlocks pinned_bytes nccl_groups nccl_calls
    bytes_within_machine bytes_between_machines nccl_connections unordered_nccl_groups"""


def take_counts():
    names = COUNTS.split()
    counts = (ctypes.c_int64 * len(names))()
    ctypes.CDLL(None).gpusim_take_counts(counts)
    return dict(zip(names, counts, strict=True))


def sharded_toy(**options):
    model = Toy()
    return model, shardopt.shard(model, **{"units": [Block], "timeout": 60} | ADAM | options)


def sweep(rank, precision, policies, shard_size):
    plain, ranks = Toy(), int(os.environ["WORLD_SIZE"])
    norms = train_plainly([torch.optim.AdamW(plain.parameters(), **ADAM)], plain, range(3), ranks)
    for stage, offload in policies:
        model, opt = sharded_toy(
            stage=stage,
            precision=precision,
            offload=offload,
            loss_scale={"initial": 256},
            shard_size=shard_size if stage else 0,
        )
        assert opt.device == torch.device("cuda", rank % torch.cuda.device_count())
        threads = set()
        model.embed.weight.register_hook(lambda _, seen=threads: seen.add(threading.get_ident()))
        got = [each.grad_norm for each in train(opt, model, range(3))]
        assert threads - {threading.get_ident()}, "backward has a thread of its own on a GPU"
        torch.testing.assert_close(got, norms, rtol=1e-5 if precision == "fp32" else 0.03, atol=0)
        # In 16 bits a weight may take a step in the wrong direction.
        assert_close(masters(opt, model), weights(plain), 1e-5 if precision == "fp32" else 2e-3)
        assert opt.nccl_bytes > 0


@pytest.mark.parametrize("turn", range(4))
def test_each_stage_precision_and_offload_on_two_and_four_ranks(turn):
    precision = ("fp32", "bf16", "fp16", "bf16-lean")[turn]
    run(2, sweep, precision, POLICIES, 0)
    run(4, sweep, precision, POLICIES[turn::4], 2 if turn % 2 == 0 else 0)


def memory_in_statistics(rank):
    torch.cuda.set_device(rank % torch.cuda.device_count())
    model = Toy().cuda()
    opt = shardopt.shard(model, stage=3, units=[Block])
    planned = opt.memory().device_bytes
    # The model has left before that came. PyTorch rounds each allocation up.
    assert planned <= torch.cuda.memory_allocated()
    assert torch.cuda.max_memory_allocated() <= planned + 2 * 512
    del model, opt
    gc.collect()
    deadline = time.monotonic() + 60
    while torch.cuda.memory_allocated():  # The other rank may read it until it drops its own.
        assert time.monotonic() < deadline
        time.sleep(0.01)

    torch.cuda.empty_cache()
    model = nn.Linear(2048, 1024, bias=False).cuda()
    before = model.weight.detach().cpu()
    torch.cuda.set_per_process_memory_fraction(24e6 / torch.cuda.mem_get_info()[1])
    with pytest.raises(shardopt.MemoryError, match="trainer's allocator"):
        shardopt.shard(model, stage=0)
    assert model.weight.is_cuda
    assert_close(model.weight.data, before, 0)


def test_the_memory_is_pytorchs():
    run(2, memory_in_statistics)


class Forking(Block):
    """It uses its weights on a stream of its own, which its caller joins."""

    def forward(self, x):
        if not x.is_cuda:
            return super().forward(x)
        self.side = torch.cuda.Stream()
        self.side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.side):
            x.record_stream(self.side)
            x = super().forward(x)
        torch.cuda.current_stream().wait_stream(self.side)
        x.record_stream(torch.cuda.current_stream())
        return x


def on_streams(_):
    for stage, offload in (1, "none"), (2, "cpu"), (3, "none"), (3, "cpu-all"):
        model = Toy()
        model.blocks[1].__class__ = Forking
        opt = shardopt.shard(model, stage=stage, offload=offload, units=[Block], **ADAM)
        for step in range(3):
            stream = torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream) if step != 1 else contextlib.nullcontext():
                opt.backward(toy_loss(model, step, opt.rank))
            torch.cuda.current_stream().wait_stream(stream)
            opt.step()
        assert_close(masters(opt, model), plain_toy(3, 2)[0])


def test_the_model_runs_on_any_stream():
    run(2, on_streams)


def beside_own_collectives(rank):
    model, opt = sharded_toy(stage=2)
    for step in range(3):
        opt.backward(toy_loss(model, step, rank))
        opt.step()  # Its gathers are still under way.
        dist.all_reduce(total := torch.tensor(rank + 1.0, device="cuda"))
        assert total == 3
    assert_close(masters(opt, model), plain_toy(3, 2)[0])
    return take_counts()["unordered_nccl_groups"] if "GPUSIM_FOLDER" in os.environ else 0


def test_the_scripts_own_collectives_are_ordered_with_ours():
    assert run(2, beside_own_collectives) == [0, 0]


@simulated
def test_they_are_not_if_the_user_turns_that_off():
    assert all(run(2, beside_own_collectives, variables={"NCCL_LAUNCH_ORDER_IMPLICIT": "0"}))


def after_a_first_collective(rank):
    del os.environ["NCCL_LAUNCH_ORDER_IMPLICIT"]  # As if shardopt had not been imported.
    torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group("nccl")
    dist.all_reduce(torch.ones(1, device="cuda"))
    with pytest.raises(shardopt.UsageError, match="used NCCL before it imported shardopt"):
        sharded_toy()


def test_an_import_that_comes_too_late_for_that_is_named():
    run(2, after_a_first_collective)


def on_one_gpu(_):
    os.environ.pop("NCCL_HOSTID", None)
    with pytest.raises(shardopt.UsageError, match="ranks 0 and 1 are on the same GPU"):
        shardopt.shard(Toy().cuda())


def bare_cuda(rank):
    assert sharded_toy(device="cuda")[1].device.index == rank % torch.cuda.device_count()


def test_each_rank_gets_a_gpu_of_its_own_or_hears_why_not():
    run(2, on_one_gpu)
    run(2, bare_cuda)


def save_alone(rank, folder):
    model, opt = sharded_toy(stage=3, offload="cpu")
    train(opt, model, range(2))
    if rank == 0:
        opt.save(folder)
        assert_close(
            dict(model.state_dict()).pop("head.weight"), plain_toy(2, 2)[0]["embed.weight"]
        )
        with torch.no_grad():
            assert model(tokens(0, 0)).isfinite()
    dist.all_reduce(total := torch.ones(1, device="cuda"))
    assert total == 2


def resume(rank, folder):
    model, opt = sharded_toy(stage=1)
    assert opt.resume(folder).step == 2
    opt.backward(toy_loss(model, 2, rank % 2))
    opt.step()
    assert_close(masters(opt, model), plain_toy(3, 2)[0])


def test_a_rank_saves_alone_while_the_other_waits_in_nccl(tmp_path):
    run(2, save_alone, tmp_path)
    run(4, resume, tmp_path)


def raising(rank):
    model, opt = sharded_toy(stage=2, timeout=170)
    train(opt, model, range(1))
    loss = toy_loss(model, 1, rank)
    if rank == 1:
        time.sleep(1)
        raise ValueError("bad batch")
    opt.backward(loss)
    torch.cuda.synchronize()  # It waits for a reduction that the other never joins.
    opt.step()


def test_a_rank_that_waits_for_its_gpu_hears_of_anothers_exception():
    first, second = outcomes(2, raising)
    assert isinstance(second, ValueError)
    assert isinstance(first, shardopt.GroupError)
    assert "rank 1 raised ValueError: bad batch" in str(first)


def test_a_rank_ends_only_once_its_gathers_have(tmp_path):
    (tmp_path / "script.py").write_text(
        "import time, shardopt, torch\nfrom toy import *\nmodel = Toy()\n"
        "opt = shardopt.shard(model, stage=2, offload='cpu', timeout=60, **ADAM)\n"
        "train(opt, model, range(2))\nif opt.rank == 0:\n    time.sleep(3)\n"
        f"    torch.save(model(tokens(9, 0)).item(), '{tmp_path}/loss')"
    )
    output_of(*torchrun(), tmp_path / "script.py")
    plain = Toy()
    plain.load_state_dict(plain_toy(2, 2)[0], strict=False)
    assert torch.load(tmp_path / "loss") == pytest.approx(plain(tokens(9, 0)).item(), rel=1e-5)


def threads_of_offload(_):
    def started(**options):
        before = len(os.listdir("/proc/self/task"))
        kept.append(sharded_toy(offload="cpu", **options))
        return len(os.listdir("/proc/self/task")) - before

    kept = []
    started(threads=1)
    alone = started(threads=1)
    assert started(threads=3) == alone + 2
    assert started() == alone + len(os.sched_getaffinity(0)) - 1


@simulated
def test_offload_gets_the_cores_that_launchers_deny_pytorch():
    run(1, threads_of_offload)


def unsharded_parameters(_):
    model = Toy()
    model.codes = nn.Parameter(torch.arange(3), requires_grad=False)
    model.register_buffer("mean", torch.zeros(2))
    opt = shardopt.shard(model, stage=3)
    assert {each.device for each in model.state_dict().values()} == {opt.device}


def test_all_tensors_move_to_the_gpu():
    run(2, unsharded_parameters)


def muon(rank):
    def change(make):
        torch.manual_seed(0)
        model = nn.Linear(40, 70, bias=False)
        before, optimizer = model.weight.detach().clone(), make(model)
        model(torch.randn(50, 40).to(model.weight.device)).sin().mean().backward()
        optimizer.step()
        return model.weight.detach().cpu() - before

    wanted = change(lambda model: torch.optim.Muon(model.parameters(), 1, weight_decay=0))
    for fp32 in False, True:
        groups = {"rule": "muon", "lr": 1, "weight_decay": 0, "ns_fp32": fp32}
        got = change(lambda x, own=groups: shardopt.shard(x, params=[own | {"params": x.weight}]))
        assert (got - wanted).norm() < 0.04 * wanted.norm()
        has_bf16 = torch.cuda.get_device_capability()[0] >= 8 and not fp32
        assert torch.allclose(got.bfloat16().float(), got, rtol=0, atol=1e-7) == has_bf16


def test_muon_iterates_in_bf16_as_pytorchs_does():
    run(2, muon)


UNITS, ELEMENTS = 6, 64 * 64


def cost_of_step(_, options):
    """Of the third, with the launches that come before `step` apart."""
    model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(UNITS)))
    opt = shardopt.shard(model, units=[nn.Linear], max_grad_norm=1, **options)
    batch, copies = (
        torch.ones(1, 64, device=opt.device),
        sys.modules["host_kernels"].blocking_copies,
    )
    for _ in range(3):
        opt.synchronize()
        take_counts()
        copies.clear()
        opt.backward(model(batch).sum())
        time.sleep(0.2)  # So that NCCL's watchdog always wakes, and not only on a slow machine.
        passes = take_counts()
        opt.step()
        step = take_counts()
    assert not copies
    return passes, step


@simulated
@pytest.mark.parametrize("stage", [2, 3])
def test_a_step_has_two_launches_for_each_unit_and_one_wait(stage):
    passes, step = run(2, cost_of_step, {"stage": stage})[0]
    assert (passes["launches"], step["launches"]) == (UNITS, UNITS)
    assert (passes["host_syncs"], step["host_syncs"]) == (0, 1)
    assert passes["bytes_within_machine"] == UNITS * 4 * ELEMENTS // 2
    # A reduction for each unit. Stage 3 gathers each twice, but for the 3 that stay.
    assert passes["nccl_groups"] == UNITS + (2 * UNITS - 3) * (stage == 3)
    assert step["nccl_groups"] == UNITS * (stage == 2)
    assert passes["fill_bytes"] == passes["host_copy_bytes"] == 0


@simulated
def test_the_sum_across_groups_overlaps_the_backward_pass():
    passes, step = run(4, cost_of_step, {"stage": 2, "shard_size": 2})[0]
    within, across = 4 * ELEMENTS // 2, 4 * ELEMENTS // 4
    assert passes["bytes_within_machine"] == UNITS * within + (UNITS - 1) * across
    assert step["bytes_within_machine"] == across
    assert (passes["host_syncs"], step["host_syncs"]) == (0, 1)
