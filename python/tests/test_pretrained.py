"""At stage 3, `from_pretrained` and `save_pretrained` never hold a whole model."""

import re
from pathlib import Path

import peft
import pytest
import torch
import transformers
from ranks import cpu_only, run
from safetensors.torch import load_file
from shardopt.accelerate import Accelerator
from toy import assert_close

SIZES = {"vocab_size": 96, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
MODELS = {
    "tied": lambda: transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**SIZES, intermediate_size=256, tie_word_embeddings=True)
    ),
    # Its files have a tensor for each expert, and the model has one for all.
    "merged": lambda: transformers.MixtralForCausalLM(
        transformers.MixtralConfig(**SIZES, intermediate_size=96, num_key_value_heads=2)
    ),
    "new head": lambda: transformers.BertModel(
        transformers.BertConfig(**SIZES, intermediate_size=256, is_decoder=True)
    ),
}


def load_and_save(rank, folder, stage):
    Accelerator(stage=stage)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "base")
    assert all(
        (type(each) is not torch.nn.Parameter) == (stage == 3) for each in model.parameters()
    )
    if rank == 0:
        model.save_pretrained(folder / str(stage))
    with torch.no_grad():
        return model(torch.arange(9, device=model.device)[None]).logits.cpu()


@pytest.mark.parametrize("name", MODELS)
def test_loading_into_shards_gives_what_loading_whole_gives(name, tmp_path):
    MODELS[name]().save_pretrained(tmp_path / "base")
    assert_close(run(2, load_and_save, tmp_path, 3), run(2, load_and_save, tmp_path, 2))
    assert_close(*(load_file(tmp_path / stage / "model.safetensors") for stage in "32"), 0)


def load_adapter(_, folder, stage):
    Accelerator(stage=stage)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "base")
    model.load_adapter(folder / "adapter")
    with torch.no_grad():
        return model(torch.arange(9, device=model.device)[None]).logits.cpu()


def test_an_adapter_loads_on_top_of_shards(tmp_path):
    (model := MODELS["tied"]()).save_pretrained(tmp_path / "base")
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    model.save_pretrained(tmp_path / "adapter")
    with torch.no_grad():
        wanted = model(torch.arange(9)[None]).logits
    assert_close(run(2, load_adapter, tmp_path, 3)[1], wanted)


def resident_bytes(key):
    return 1024 * int(re.search(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def growth_while_loading_and_saving(rank, folder):
    Accelerator(stage=3)
    kind = transformers.LlamaForCausalLM
    Path("/proc/self/clear_refs").write_text("5")  # It resets the peak.
    before = resident_bytes("VmRSS")
    model = kind.from_pretrained(folder / "base")
    if rank == 0:
        model.save_pretrained(folder / "saved")
    return resident_bytes("VmHWM") - before


@cpu_only
def test_no_rank_holds_half_of_a_model(tmp_path):
    sizes = SIZES | {"hidden_size": 512, "num_hidden_layers": 32, "intermediate_size": 1536}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).save_pretrained(
        tmp_path / "base"
    )
    base, saved = (tmp_path / name / "model.safetensors" for name in ("base", "saved"))
    variables = {"SHARDOPT_SHARED_MEMORY": "0"}  # A peer's pages would count as a rank's own.
    growths = run(4, growth_while_loading_and_saving, tmp_path, variables=variables)
    assert max(growths) < base.stat().st_size / 2
    assert_close(load_file(saved), load_file(base), 0)
