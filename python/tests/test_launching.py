"""The examples under real launchers, and a trainer in C++."""

import re
from pathlib import Path

import diffusers
import safetensors.torch
import shardopt
import transformers
from commands import output_of, shardopt_launch, torchrun
from PIL import Image
from test_models import unet
from toy import assert_close
from transformers.convert_slow_tokenizer import bytes_to_unicode

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples/python"
TRAIN_GPT = ROOT / "build/release/bin/train_gpt"


def test_the_quickstart_of_the_readme_learns():
    path = EXAMPLES / "quickstart.py"
    assert f"```python\n{path.read_text()}```" in (ROOT / "README.md").read_text()
    losses = [float(each) for each in re.findall(r"loss (\S+)", output_of(*torchrun(), path))]
    assert losses[-1] < 0.05 * losses[0]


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
