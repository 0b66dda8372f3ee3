"""No wait is endless, a failed save loses nothing, and a failed load changes nothing."""

import contextlib
import copy
import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from fractions import Fraction

import pytest
import shardopt
import torch
import torch.distributed as dist
from accelerate.utils import ProjectConfiguration
from ranks import outcomes, run
from shardopt.accelerate import Accelerator
from shardopt.transformers import Trainer, TrainingArguments
from toy import ADAM, Toy, assert_close, masters, toy_loss, train


def sharded(**options):
    model = Toy()
    return model, shardopt.shard(model, **{"stage": 3, "device": "cpu"} | ADAM | options)


@contextlib.contextmanager
def files_of_at_most(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def wait_for_file(path):
    while not path.exists():
        time.sleep(0.01)


def start_without_rank_1(rank, has_group, is_interrupted, folder):
    if has_group:
        dist.init_process_group("gloo")
    if rank == 1:
        return wait_for_file(folder / "left")
    if is_interrupted:
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
    try:
        return sharded(timeout=600 if is_interrupted else 1)
    finally:
        (folder / "left").touch()


@pytest.mark.parametrize("has_group", [False, True])
@pytest.mark.parametrize("is_interrupted", [False, True])
def test_the_first_shard_ends_at_the_timeout_or_on_ctrl_c(has_group, is_interrupted, tmp_path):
    error, _ = outcomes(2, start_without_rank_1, has_group, is_interrupted, tmp_path)
    assert isinstance(error, KeyboardInterrupt if is_interrupted else shardopt.GroupError)


def die_and_leave_a_child(rank, folder):
    model, opt = sharded()
    if rank == 1:
        multiprocessing.get_context("fork").Process(
            target=wait_for_file, args=[folder / "left"]
        ).start()
        os.kill(os.getpid(), signal.SIGKILL)
    try:
        train(opt, model, [0])
    finally:
        (folder / "left").touch()


@pytest.mark.parametrize("shared_memory", ["1", "0"])
def test_a_forked_child_does_not_hide_a_death(shared_memory, tmp_path):
    variables = {"SHARDOPT_SHARED_MEMORY": shared_memory}
    error, _ = outcomes(2, die_and_leave_a_child, tmp_path, variables=variables)
    assert "lost rank 1" in str(error)


def test_a_last_background_save_that_fails_gives_a_failing_status(tmp_path):
    script = f"""
import resource, shardopt, torch
opt = shardopt.shard(torch.nn.Linear(256, 256))
resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
opt.save({str(tmp_path)!r}, background=True)
"""
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert ended.returncode == 1
    assert "the background save of rank 0 failed: cannot write" in ended.stderr


def fail_a_save_state(rank, folder, is_automatic):
    project = ProjectConfiguration(folder, automatic_checkpoint_naming=is_automatic, total_limit=1)
    accelerator, model = Accelerator(project_config=project), torch.nn.Linear(256, 256)
    opt = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(opt, 1, 0.5)
    model, opt, scheduler = accelerator.prepare(model, opt, scheduler)
    target = None if is_automatic else folder

    def hook(_, weights, output):
        os.makedirs(f"{output}/extra", exist_ok=True)
        weights.clear()

    accelerator.register_save_state_pre_hook(hook)

    def step_and_save():
        accelerator.backward(model(torch.ones(256)).square().mean())
        opt.step()
        scheduler.step()
        accelerator.save_state(target)

    step_and_save()
    step_and_save()
    saved = scheduler.state_dict()
    with files_of_at_most(100_000 if rank == 1 else 1 << 30), pytest.raises(shardopt.FileError):
        step_and_save()
    accelerator.load_state(target)
    assert (accelerator.sharded_optimizer.step_count, scheduler.state_dict()) == (2, saved)
    step_and_save()


@pytest.mark.parametrize("is_automatic", [False, True])
def test_a_failed_save_state_leaves_the_last_one_whole(is_automatic, tmp_path):
    (tmp_path / "extra").mkdir()
    (tmp_path / "extra/notes.txt").touch()
    run(2, fail_a_save_state, str(tmp_path), is_automatic)
    assert len(list(tmp_path.rglob("manifest.json"))) == 1
    assert (tmp_path / "extra/notes.txt").exists()
    assert not list(tmp_path.rglob(".*partial"))


class Regression(torch.nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).square().mean()}


def fail_a_trainers_save(_, folder):
    def train_to(steps, resume=None):
        arguments = TrainingArguments(
            folder, max_steps=steps, save_steps=1, report_to=[], disable_tqdm=True
        )
        rows = [{"x": torch.ones(256)}] * 16
        trainer = Trainer(Regression(256, 256), arguments, train_dataset=rows)
        trainer.train(resume)
        return trainer.sharded_optimizer.step_count

    train_to(1)
    with files_of_at_most(400_000), pytest.raises(shardopt.FileError):
        train_to(2, True)
    with pytest.raises(shardopt.FileError, match="did not finish"):
        train_to(3, f"{folder}/checkpoint-2")
    assert train_to(3, True) == 3


def test_trainer_passes_over_a_save_that_did_not_finish(tmp_path):
    run(1, fail_a_trainers_save, str(tmp_path))


def test_a_state_that_cannot_be_read_is_refused_before_anything_is_loaded(tmp_path):
    model, opt = sharded()
    with torch.serialization.safe_globals([Fraction]):
        opt.save(tmp_path, state=Fraction(1, 2))
    train(opt, model, [0])
    before = masters(opt, model)
    with pytest.raises(shardopt.FileError, match="Fraction"):
        opt.resume(tmp_path)
    assert_close(masters(opt, model), before, 0)


def import_a_nan(_):
    model, opt = sharded()
    train(opt, model, [0])
    state, before = (copy.deepcopy(opt.state_dict()) for _ in range(2))
    for entry in state["state"].values():
        entry["exp_avg"] += 1
    entry["exp_avg"].view(-1)[-1] = torch.nan
    with pytest.raises(shardopt.UsageError, match="must be finite"):
        opt.import_state_dict(state)
    assert_close(opt.state_dict()["state"], before["state"], 0)


def test_an_import_that_fails_on_one_rank_changes_nothing_on_any():
    run(2, import_a_nan)


def save_own_seeds(rank, folder):
    _, opt = sharded()
    opt.save(folder, state={"epoch": torch.tensor(3), "seed": rank})


def resume_state(_, folder):
    return sharded()[1].resume(folder).state


def test_an_added_rank_gets_no_state_that_was_another_ranks_own(tmp_path):
    run(2, save_own_seeds, tmp_path)
    assert run(3, resume_state, tmp_path) == [
        {"epoch": 3, "seed": 0},
        {"epoch": 3, "seed": 1},
        {"epoch": 3},
    ]


def test_a_step_after_too_few_passes_is_refused():
    model, opt = sharded(accumulation_steps=2)
    opt.backward(toy_loss(model, 0, 0))
    with pytest.raises(shardopt.UsageError, match="only 1 backward passes"):
        opt.step()
    assert opt.step(weight=1).applied
