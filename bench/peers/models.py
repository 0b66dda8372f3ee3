"""The models that train_step.py trains, with random weights and no dropout."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers


def text_loss(model: Any, generator: torch.Generator) -> torch.Tensor:
    tokens = torch.randint(32000, (1, 128), generator=generator)
    return model(input_ids=tokens, labels=tokens).loss


@dataclass
class Recipe:
    make: Callable[[], torch.nn.Module]
    loss: Callable[[Any, torch.Generator], torch.Tensor] = text_loss
    is_bf16: bool = False
    compiles_blocks: bool = False


def gpt2() -> torch.nn.Module:
    config = transformers.GPT2Config(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, use_cache=False)
    return transformers.GPT2LMHeadModel(config)


def decoder(kind: str, dtype: torch.dtype = torch.float32, **sizes: int) -> torch.nn.Module:
    usual = {"hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 12}
    usual |= {"num_attention_heads": 12, "num_key_value_heads": 12, "use_cache": False}
    config = transformers.AutoConfig.for_model(kind, **usual | sizes)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def lora() -> torch.nn.Module:
    import peft

    base = decoder("llama", torch.bfloat16, num_hidden_layers=24)
    config = peft.LoraConfig(r=16, target_modules="all-linear")
    return peft.get_peft_model(base, config, autocast_adapter_dtype=False)


def t5() -> torch.nn.Module:
    config = transformers.T5Config(dropout_rate=0, decoder_start_token_id=0)
    return transformers.T5ForConditionalGeneration(config)


def clip() -> torch.nn.Module:
    return transformers.CLIPTextModel(transformers.CLIPTextConfig())


def clip_loss(model: Any, generator: torch.Generator) -> torch.Tensor:
    return model(torch.randint(32000, (1, 77), generator=generator))[0].sin().mean()


def unet() -> torch.nn.Module:
    import diffusers

    return diffusers.UNet2DConditionModel(
        block_out_channels=(96, 192, 384, 384), cross_attention_dim=256
    )


def unet_loss(model: Any, generator: torch.Generator) -> torch.Tensor:
    noise, text = torch.randn(1, 4, 8, 8, generator=generator), torch.ones(1, 77, 256)
    return (model(noise, 500, text).sample - noise).square().mean()


def vae() -> torch.nn.Module:
    import diffusers

    blocks = ("DownEncoderBlock2D",) * 4, ("UpDecoderBlock2D",) * 4
    return diffusers.AutoencoderKL(3, 3, *blocks, (128, 256, 512, 512), layers_per_block=2)


def vae_loss(model: Any, generator: torch.Generator) -> torch.Tensor:
    image = torch.randn(1, 3, 16, 16, generator=generator)
    return (model(image).sample - image).square().mean()


RECIPES = {
    "gpt2": Recipe(gpt2),
    "llama": Recipe(lambda: decoder("llama"), is_bf16=True, compiles_blocks=True),
    "lora": Recipe(lora, is_bf16=True),
    "t5": Recipe(t5),
    "mixtral": Recipe(lambda: decoder("mixtral", hidden_size=384, intermediate_size=512)),
    "clip": Recipe(clip, clip_loss),
    "unet": Recipe(unet, unet_loss),
    "vae": Recipe(vae, vae_loss),
}
