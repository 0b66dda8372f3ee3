"""Real launchers, two machines, the examples, and a trainer in C++."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import diffusers
import pytest
import safetensors.torch
import shardopt
import torch
import transformers
from commands import finish, output_of, shardopt_launch, start, torchrun
from PIL import Image
from ranks import free_port
from test_models import unet
from test_training import plain_toy
from toy import assert_close
from transformers.convert_slow_tokenizer import bytes_to_unicode

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples/python"
JOB = Path(__file__).with_name("job.py")
TRAIN_GPT = ROOT / "build/release/bin/train_gpt"


def require_results(folder, ranks):
    for rank in range(ranks):
        assert_close(torch.load(folder / str(rank)), plain_toy(3, ranks)[0])


def test_mpirun_serves_as_a_launcher(tmp_path):
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-np", 2]
    output_of(*mpirun, sys.executable, JOB, tmp_path, MASTER_PORT=str(free_port()))
    require_results(tmp_path, 2)


@contextlib.contextmanager
def two_machines():
    """Two network namespaces, with one cable between them. Gives the words that enter each."""
    names = [f"shardopt-{os.getpid()}-{index}" for index in range(2)]
    if (
        not shutil.which("ip")
        or subprocess.run(["ip", "netns", "add", names[0]], check=False).returncode
    ):
        pytest.skip("it needs `ip netns`, and so root")
    try:
        output_of("ip", "netns", "add", names[1])
        output_of(
            "ip",
            "link",
            "add",
            "wire",
            "netns",
            names[0],
            "type",
            "veth",
            "peer",
            "wire",
            "netns",
            names[1],
        )
        for index, name in enumerate(names):
            output_of("ip", "-n", name, "address", "add", f"10.0.0.{index + 1}/24", "dev", "wire")
            for link in ("lo", "wire"):
                output_of("ip", "-n", name, "link", "set", link, "up")
        yield [["ip", "netns", "exec", name] for name in names]
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], check=False)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(["--fail"], "rank 3 raised ValueError: bad batch"), (["--die", "--hybrid"], ".*lost rank 3")],
)
def test_two_machines_train_and_hear_of_a_failure(tmp_path, flags, cause):
    def train(machines, *flags):
        meeting = {
            "MASTER_ADDR": "10.0.0.1",
            "MASTER_PORT": "29500",
            "WORLD_SIZE": "4",
            "GLOO_SOCKET_IFNAME": "wire",
        }
        processes = [
            start(
                *machines[rank // 2],
                sys.executable,
                JOB,
                tmp_path,
                *flags,
                RANK=str(rank),
                **meeting,
            )
            for rank in range(4)
        ]
        return [(finish(each), each.returncode) for each in processes]

    with two_machines() as machines:
        for output, status in train(machines, *flags[1:]):
            assert status == 0, output
        require_results(tmp_path, 4)
        for output, status in train(machines, *flags)[:3]:
            assert status == 1
            assert re.search(f"GroupError: {cause}", output), output


def test_the_quickstart_of_the_readme_learns():
    path = EXAMPLES / "quickstart.py"
    assert f"```python\n{path.read_text()}```" in (ROOT / "README.md").read_text()
    losses = [float(each) for each in re.findall(r"loss (\S+)", output_of(*torchrun(), path))]
    assert losses[-1] < 0.05 * losses[0]


def test_the_script_for_a_gpu_passes_on_the_cpu():
    assert "fp16 3 cpu-all" in output_of(sys.executable, JOB.with_name("on_gpu.py"), "cpu")


def byte_tokenizer(kind):
    symbols = sorted(bytes_to_unicode().values())
    words = [*symbols, *(f"{each}</w>" for each in symbols), "<|startoftext|>", "<|endoftext|>"]
    return kind(
        vocab={word: index for index, word in enumerate(words)}, merges=[], model_max_length=8
    )


def test_the_example_of_trainer_lowers_the_loss(tmp_path):
    config = transformers.GPT2Config(vocab_size=514, n_embd=96, n_layer=2, n_head=4, n_positions=64)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "base")
    tokenizer = byte_tokenizer(transformers.GPT2Tokenizer)
    tokenizer.save_pretrained(tmp_path / "base")
    text = ROOT / "README.md"
    output_of(
        *torchrun(),
        "-m",
        "shardopt.run",
        EXAMPLES / "fine_tune_gpt2.py",
        text,
        tmp_path / "tuned",
        f"--model={tmp_path}/base",
    )
    ids = tokenizer(text.read_text()[:64], return_tensors="pt").input_ids
    before, after = (
        transformers.GPT2LMHeadModel.from_pretrained(tmp_path / name)(ids, labels=ids).loss
        for name in ("base", "tuned")
    )
    assert after < before - 0.3


def test_the_example_of_diffusers_writes_a_lora_that_a_pipeline_opens(tmp_path):
    text = transformers.CLIPTextConfig(
        vocab_size=514,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        bos_token_id=512,
        eos_token_id=513,
    )
    pipeline = diffusers.StableDiffusionPipeline(
        diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=8),
        transformers.CLIPTextModel(text),
        byte_tokenizer(transformers.CLIPTokenizer),
        unet(),
        diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
    pipeline.unet.register_to_config(sample_size=8)
    pipeline.save_pretrained(tmp_path / "base")
    (tmp_path / "pictures").mkdir()
    Image.new("RGB", (20, 20), "red").save(tmp_path / "pictures/red.png")
    output_of(
        *shardopt_launch(tmp_path),
        EXAMPLES / "diffusers_lora.py",
        tmp_path / "base",
        tmp_path / "pictures",
        "red",
        tmp_path / "lora",
        "--steps=3",
    )
    pipeline.load_lora_weights(tmp_path / "lora", weight_name="pytorch_lora_weights.safetensors")
    trained = [each for name, each in pipeline.unet.named_parameters() if "lora_B" in name]
    assert trained
    assert all(each.any() for each in trained)


def test_checkpoints_pass_between_cpp_and_python(tmp_path):
    def train_gpt(folder, steps):
        flags = [
            "--ranks=3",
            "--precision=fp32",
            "--batch=3",
            "--width=16",
            "--layers=2",
            "--context=8",
            "--sample=0",
        ]
        return output_of(
            TRAIN_GPT,
            *flags,
            f"--steps={steps}",
            f"--checkpoint={tmp_path / folder}",
            f"--export={tmp_path / folder}.safetensors",
        )

    def exported(folder):
        return safetensors.torch.load_file(tmp_path / f"{folder}.safetensors")

    train_gpt("cpp", 3)
    config = transformers.GPT2Config(vocab_size=256, n_embd=16, n_layer=2, n_head=4, n_positions=8)
    opt = shardopt.shard(transformers.GPT2LMHeadModel(config))
    resumed = opt.resume(tmp_path / "cpp")
    assert (resumed.step, resumed.state) == (3, b"3")
    assert_close({name: opt.master_weight(name) for name in exported("cpp")}, exported("cpp"), 0)

    opt.save(tmp_path / "python", b"3")
    for folder in ("cpp", "python"):
        assert "resumed after step 3" in train_gpt(folder, 6)
    assert_close(exported("python"), exported("cpp"), 0)
