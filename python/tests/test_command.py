"""The command that comes with the wheel."""

import json
import subprocess

import pytest
import shardopt
from commands import SHARDOPT, output_of
from shardopt import _launcher
from test_models import llama


@pytest.mark.parametrize(
    ("flags", "config", "cause"),
    [
        ([], {"zero_optimization": {"zero_quantized_gradients": True}}, "zero_quantized_gradients"),
        (["--hostfile=hosts"], {}, "hostfile"),
    ],
)
def test_a_setting_that_we_cannot_honour_stops_the_job_at_start(flags, config, cause, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "script.py").write_text("open('started', 'w')")
    command = [
        *SHARDOPT,
        "launch",
        "--use_deepspeed",
        "--deepspeed_config_file=config.json",
        *flags,
    ]
    ended = subprocess.run([*command, "script.py"], cwd=tmp_path, capture_output=True, text=True)
    assert ended.returncode == 1
    assert cause in ended.stderr
    assert "Traceback" not in ended.stderr
    assert not (tmp_path / "started").exists()


def test_a_file_that_is_no_yaml_is_named_with_its_line(tmp_path):
    (tmp_path / "job.yaml").write_text("deepspeed_config:\n\tzero_stage: 3\n")
    with pytest.raises(shardopt.Error, match=r"job\.yaml.*2"):
        _launcher.launch([f"--config_file={tmp_path}/job.yaml", __file__])


def test_plan_needs_only_the_config_of_a_model(tmp_path):
    model = llama()
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(tmp_path)
    plan = json.loads(output_of(*SHARDOPT, "plan", tmp_path, "--ranks=2", "--json"))
    assert plan["parameters"] == sum(each.numel() for each in model.parameters())
