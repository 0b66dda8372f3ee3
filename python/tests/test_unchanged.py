"""Scripts that know nothing of shardopt give, under its launcher, what they give under DDP."""

import importlib.util
import json
import runpy
import sys
from pathlib import Path

import pytest
import shardopt
import shardopt.run
import torch
from commands import SHARDOPT, output_of, shardopt_launch
from ranks import DEVICE, cpu_only, free_port, outcomes, run
from safetensors.torch import load_file
from toy import ADAM, Toy, assert_close, train_plainly, weights

SCRIPTS = Path(__file__).with_name("scripts")
#: Lightning then knows that its ranks have been started.
ELASTIC = {"TORCHELASTIC_RUN_ID": "test", "GROUP_RANK": "0"}
ELASTIC |= {"ACCELERATE_USE_CPU": str(DEVICE == "cpu").lower()}


def run_plainly(_, script, *arguments):
    sys.argv = [str(SCRIPTS / script), *map(str, arguments)]
    runpy.run_path(sys.argv[0], run_name="__main__")


def run_launched(_, flags, script, *arguments):
    """Returns the class and the stage of each model that was sharded."""
    from shardopt import _job

    sharded = []
    report = _job.report

    def note(model, settings):
        sharded.extend((type(each).__name__, settings.stage) for each in model.roots.values())
        report(model, settings)

    _job.report = note
    sys.argv = ["run", *map(str, [*flags, SCRIPTS / script, *arguments])]
    shardopt.run.main()
    return sharded


def plainly(*arguments):
    run(2, run_plainly, *arguments, variables=ELASTIC)


def launched(*arguments, flags=(), ranks=2):
    return run(ranks, run_launched, flags, *arguments, variables=ELASTIC)[0]


def config_file(folder, stage, **rest):
    path = folder / "deepspeed.json"
    path.write_text(json.dumps({"zero_optimization": {"stage": stage}} | rest))
    return path


def result(folder):
    return torch.load(folder / "result.pt", "cpu")


def test_the_environment_has_no_deepspeed():
    assert importlib.util.find_spec("deepspeed") is None


def test_an_accelerate_script_saves_validates_and_resumes(tmp_path):
    plainly("with_accelerate.py", tmp_path / "ddp", 4)
    script = SCRIPTS / "with_accelerate.py"
    output = output_of(*shardopt_launch(tmp_path), script, tmp_path / "ours", 4)
    assert_close(result(tmp_path / "ours"), result(tmp_path / "ddp"))
    assert "shardopt: Toy and Block: 11,092 parameters, 11,092 trained" in output
    assert f"stage 3 on 2 {DEVICE} ranks, fp32, accumulation 2" in output

    for stage, saver in (2, "ours"), (3, "ddp"):
        folder, flags = tmp_path / f"from-{saver}", ["--config", config_file(tmp_path, stage)]
        checkpoint = tmp_path / saver / "checkpoint-2"
        assert ("Toy", stage) in launched("with_accelerate.py", folder, 4, checkpoint, flags=flags)
        assert_close(result(folder), result(tmp_path / "ddp"))


def test_a_script_that_does_not_clip_is_not_clipped(tmp_path):
    (tmp_path / "script.py").write_text(
        "import accelerate, torch\nmodel = torch.nn.Linear(1, 1)\nbias = model.bias.item()\n"
        "optimizer = torch.optim.SGD(model.parameters(), 1)\n"
        "wrapped, optimizer = accelerate.Accelerator().prepare(model, optimizer)\n"
        "wrapped(torch.ones(1).to(model.bias.device)).mul(8).backward()\noptimizer.step()\n"
        "assert abs(model.bias.item() - bias + 8) < 1e-5"
    )
    launched(tmp_path / "script.py", flags=["--config", config_file(tmp_path, 2)], ranks=1)


@cpu_only
def test_autocast_for_a_gpu_holds_on_the_cpu(tmp_path):
    (tmp_path / "script.py").write_text(
        "import accelerate, torch\naccelerate.Accelerator(mixed_precision='bf16')\n"
        "with torch.autocast('cuda'):\n"
        "    assert torch.nn.Linear(2, 2)(torch.ones(2)).dtype == torch.bfloat16"
    )
    launched(tmp_path / "script.py")


def llama():
    """A GPU machine may lack what that file imports."""
    return importlib.import_module("test_models").llama()


def trained(folder):
    files = {str(x.relative_to(folder)): load_file(x) for x in folder.rglob("*.safetensors")}
    assert files
    return files, torch.tensor(json.loads((folder / "log.json").read_text()))


@pytest.mark.parametrize(("kind", "has_reference"), [("sft", False), ("dpo", True), ("grpo", True)])
def test_a_trainer_of_trl_loads_into_shards_and_syncs_its_reference(kind, has_reference, tmp_path):
    llama().save_pretrained(tmp_path / "base")
    script = "with_trainer.py", f"--kind={kind}", f"--base={tmp_path}/base"
    plainly(*script, f"--output_dir={tmp_path}/ddp")
    config = config_file(tmp_path, 3)
    sharded = launched(*script, f"--output_dir={tmp_path}/ours", f"--deepspeed={config}")
    assert [stage for _, stage in sharded] == [3] * (2 + has_reference)  # Loaded, and then trained.
    assert_close(trained(tmp_path / "ours"), trained(tmp_path / "ddp"), 5e-5)


def test_trl_may_run_the_model_before_it_trains(tmp_path):
    llama().save_pretrained(tmp_path / "base")
    script = "with_trainer.py", "--kind=precomputed", f"--base={tmp_path}/base"
    plainly(*script, f"--output_dir={tmp_path}/ddp")
    launched(*script, f"--output_dir={tmp_path}/ours", f"--deepspeed={config_file(tmp_path, 2)}")
    assert_close(trained(tmp_path / "ours"), trained(tmp_path / "ddp"), 5e-5)


def test_the_flags_of_deepspeed_start_a_trainer_that_generates(tmp_path):
    plainly("with_trainer.py", "--kind=seq2seq", f"--output_dir={tmp_path}/ddp")
    output = output_of(
        *(*SHARDOPT, "launch", "--num_gpus=2", f"--master_port={free_port()}"),
        *(SCRIPTS / "with_trainer.py", "--kind=seq2seq", f"--output_dir={tmp_path}/ours"),
        f"--deepspeed={config_file(tmp_path, 3)}",
    )
    assert f"stage 3 on 2 {DEVICE} ranks" in output
    assert_close(trained(tmp_path / "ours"), trained(tmp_path / "ddp"), 5e-5)


def test_lightning_trains_and_shares_its_checkpoints_with_ddp(tmp_path):
    script = "with_lightning.py"
    plainly(script, tmp_path / "ddp", "ddp")
    assert launched(script, tmp_path / "launched", "deepspeed_stage_2") == [("Module", 2)]
    plainly(script, tmp_path / "ours", "ours", tmp_path / "launched/epoch=0.ckpt")
    plainly(script, tmp_path / "back", "ddp", tmp_path / "launched/epoch=0.ckpt")
    for name in "launched", "ours", "back":
        assert_close(result(tmp_path / name), result(tmp_path / "ddp"))


def test_a_script_for_the_engine_trains_and_resumes_at_another_stage(tmp_path):
    model = Toy()
    model.embed.weight.data[0] = 0
    optimizer = torch.optim.AdamW(model.parameters(), **ADAM)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    norms = train_plainly([optimizer], model, range(4), 4, clip=0.5, scheduler=scheduler)

    for stage, steps in (3, 2), (1, 4):
        config = config_file(tmp_path, stage, gradient_accumulation_steps=2, gradient_clipping=0.5)
        arguments = f"--deepspeed_config={config}", f"--folder={tmp_path}", f"--steps={steps}"
        assert launched("with_deepspeed.py", *arguments, flags=["--local-rank"]) == [("Toy", stage)]
    assert_close(result(tmp_path), [weights(model), norms[-1]])


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("deepspeed.pipe.PipelineModule([])", "shardopt has no deepspeed.pipe.PipelineModule"),
        ("deepspeed.initialize(model=Toy(), config={}, mpu=1)", "mpu"),
        ("deepspeed.initialize(model=Toy(), config=ZERO)[0].eval_batch()", "has 'eval_batch'"),
    ],
)
def test_a_call_of_deepspeed_that_we_lack_is_named(line, cause, tmp_path):
    start = "import deepspeed\nfrom toy import Toy\nZERO = {'zero_optimization': {'stage': 3}}\n"
    (tmp_path / "script.py").write_text(start + line)
    for error in outcomes(2, run_launched, [], tmp_path / "script.py"):
        assert cause in str(error)
