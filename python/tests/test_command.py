"""The command that comes with the wheel."""

import json
import subprocess

import pytest
from commands import SHARDOPT, output_of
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
    command = [SHARDOPT, "launch", "--use_deepspeed", "--deepspeed_config_file=config.json", *flags]
    ended = subprocess.run([*command, "script.py"], cwd=tmp_path, capture_output=True, text=True)
    assert ended.returncode == 1
    assert cause in ended.stderr
    assert "Traceback" not in ended.stderr
    assert not (tmp_path / "started").exists()


def test_plan_needs_only_the_config_of_a_model(tmp_path):
    model = llama()
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(tmp_path)
    plan = json.loads(output_of(SHARDOPT, "plan", tmp_path, "--ranks=2", "--json"))
    assert plan["parameters"] == sum(each.numel() for each in model.parameters())
