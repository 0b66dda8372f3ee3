"""Unmodified classes of transformers, diffusers and peft, with the units that `shard` finds."""

import diffusers
import peft
import pytest
import shardopt
import torch
import transformers
from accelerate import init_empty_weights
from ranks import run
from torch import nn
from toy import ADAM, assert_close, masters, train, train_plainly, weights

LLAMA = {
    "vocab_size": 96,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
BERT = {
    "vocab_size": 96,
    "hidden_size": 96,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
VISION = {
    "hidden_size": 96,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "image_size": 16,
    "patch_size": 4,
}


def random(step, rank):
    return torch.Generator().manual_seed(100 * step + rank)


def text_loss(model, step, rank):
    ids = torch.randint(3, 96, (2, 8), generator=random(step, rank))
    torch.manual_seed(step + rank)  # For dropout.
    return model(input_ids=ids, labels=ids).loss


def image_loss(model, step, rank):
    torch.manual_seed(step + rank)
    return model(torch.randn(2, 3, 16, 16), labels=torch.tensor([0, 1])).loss


def clip_loss(model, step, rank):
    torch.manual_seed(step + rank)
    return model(torch.randint(96, (3, 8)), torch.randn(3, 3, 16, 16), return_loss=True).loss


def unet_loss(model, step, rank):
    torch.manual_seed(step + rank)
    noise = torch.randn(2, 4, 8, 8)
    return (
        (model(noise, torch.tensor([3, 700]), torch.randn(2, 5, 32)).sample.float() - noise)
        .square()
        .mean()
    )


def vae_loss(model, step, rank):
    torch.manual_seed(step + rank)
    images = torch.randn(2, 3, 8, 8)
    return (model.decode(model.encode(images).latent_dist.mean).sample - images).square().mean()


def sequence_loss(model, step, rank):
    torch.manual_seed(step + rank)
    output = model(torch.randn(2, 5, 96))
    return (output[0] if isinstance(output, tuple) else output).sin().mean()


def causal(kind, **settings):
    return lambda: transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **settings)
    )


def unet():
    return diffusers.UNet2DConditionModel(
        block_out_channels=(32, 64),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=32,
        norm_num_groups=8,
    )


def with_lora(make, targets, **options):
    return lambda: peft.get_peft_model(
        make(),
        peft.LoraConfig(r=4, target_modules=targets, init_lora_weights="gaussian", **options),
    )


def recomputing(make, reentrant):
    def made():
        model = make()
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model.enable_input_require_grads()
        return model

    return made


def recomputing_unet():
    model = unet()
    model.enable_gradient_checkpointing()
    return model


gpt2 = causal(
    "gpt2",
    vocab_size=96,
    n_embd=96,
    n_layer=2,
    n_head=4,
    n_positions=32,
    bos_token_id=1,
    eos_token_id=2,
)
llama = causal("llama", **LLAMA)
MODELS = {
    "gpt2": (gpt2, text_loss),
    "llama, reentrant": (recomputing(llama, True), text_loss),
    "llama, not reentrant": (recomputing(llama, False), text_loss),
    "mixtral": (causal("mixtral", num_local_experts=8, num_experts_per_tok=1, **LLAMA), text_loss),
    "gemma2": (causal("gemma2", head_dim=24, **LLAMA), text_loss),
    "mamba": (
        causal("mamba", vocab_size=96, hidden_size=112, num_hidden_layers=2, state_size=4),
        text_loss,
    ),
    "bert": (lambda: transformers.BertForMaskedLM(transformers.BertConfig(**BERT)), text_loss),
    "albert": (
        lambda: transformers.AlbertForMaskedLM(transformers.AlbertConfig(**BERT)),
        text_loss,
    ),
    "deberta": (
        lambda: transformers.DebertaV2ForMaskedLM(
            transformers.DebertaV2Config(
                relative_attention=True, pos_att_type=["p2c", "c2p"], **BERT
            )
        ),
        text_loss,
    ),
    "t5": (
        lambda: transformers.T5ForConditionalGeneration(
            transformers.T5Config(
                vocab_size=96,
                d_model=96,
                d_kv=24,
                d_ff=192,
                num_layers=2,
                num_heads=4,
                decoder_start_token_id=0,
            )
        ),
        text_loss,
    ),
    "vit": (
        lambda: transformers.ViTForImageClassification(transformers.ViTConfig(**VISION)),
        image_loss,
    ),
    "resnet": (
        lambda: transformers.ResNetForImageClassification(
            transformers.ResNetConfig(
                embedding_size=16, hidden_sizes=[64, 96], depths=[2, 2], layer_type="basic"
            )
        ),
        image_loss,
    ),
    "clip": (
        lambda: transformers.CLIPModel(
            transformers.CLIPConfig(
                text_config=BERT | {"bos_token_id": 1, "eos_token_id": 2}, vision_config=VISION
            )
        ),
        clip_loss,
    ),
    "lora": (
        recomputing(with_lora(llama, ["q_proj", "v_proj"], modules_to_save=["lm_head"]), False),
        text_loss,
    ),
    "dora": (with_lora(llama, ["q_proj"], use_dora=True), text_loss),
    "unet": (recomputing_unet, unet_loss),
    "unet with lora": (with_lora(unet, ["to_q", "to_v"]), unet_loss),
    "vae": (lambda: diffusers.AutoencoderKL(block_out_channels=(64,), norm_num_groups=8), vae_loss),
    "encoder": (
        lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(96, 4, 192, batch_first=True), 2),
        sequence_loss,
    ),
    "lstm": (lambda: nn.LSTM(96, 96, 2), sequence_loss),
    "weight norm": (
        lambda: nn.Sequential(
            *(nn.utils.parametrizations.weight_norm(nn.Linear(96, 96)) for _ in range(2))
        ),
        sequence_loss,
    ),
}


def make(name):
    torch.manual_seed(0)
    return MODELS[name][0]().train()


#: A large eps keeps Adam from making whole steps of gradients that are only rounding errors.
SETTINGS = ADAM | {"eps": 1e-3}


def train_model(rank, name):
    results = []
    for stage in (1, 3):
        model = make(name)
        opt = shardopt.shard(model, stage=stage, max_grad_norm=1, **SETTINGS)
        train(opt, model, range(3), MODELS[name][1])
        results.append(masters(opt, model))
    return results


@pytest.mark.parametrize("name", MODELS)
def test_a_model_trains_as_with_adamw(name):
    model = make(name)
    adamw = torch.optim.AdamW(model.parameters(), **SETTINGS)
    train_plainly([adamw], model, range(3), 2, MODELS[name][1], clip=1)
    for got in run(2, train_model, name)[1]:
        assert_close(got, weights(model))


@pytest.mark.parametrize("name", ["gpt2", "mixtral", "resnet", "unet with lora"])
def test_a_model_has_the_loss_and_the_gradients_of_autocast(name):
    plain, model = make(name), make(name)
    plain.forward = torch.autocast("cpu", torch.bfloat16)(plain.forward)
    shardopt.shard(model, stage=3, precision="bf16", device="cpu")
    results = []
    for each in (model, plain):
        loss = MODELS[name][1](each, 0, 0)
        loss.backward()
        results.append([loss, *(p.grad.clone() for p in each.parameters() if p.grad is not None)])
    assert_close(*results, 1e-6)


def test_the_units_are_the_layers():
    assert list(shardopt.shard(make("gpt2"), device="cpu").units) == [
        "(root)",
        "transformer.h.0",
        "transformer.h.1",
    ]


def generate(model, rank):
    return model.eval().generate(
        torch.tensor([[5, 6, 7 + rank]]), max_new_tokens=3 + 4 * rank, do_sample=False
    )


def generate_sharded(rank):
    model = make("llama, reentrant")
    opt = shardopt.shard(model, stage=3)
    ids = generate(model, rank)
    assert train(opt, model.train(), [0], text_loss)[0].applied
    return ids


def test_ranks_may_generate_texts_of_different_lengths():
    assert_close(
        run(2, generate_sharded), [generate(make("llama, reentrant"), rank) for rank in range(2)], 0
    )


def load_into_empty(rank, name, folder, by_accelerate):
    with init_empty_weights() if by_accelerate else torch.device("meta"):
        model = make(name)
    opt = shardopt.shard(model, stage=3)
    with pytest.raises(shardopt.UsageError, match="load_weights"):
        MODELS[name][1](model, 0, 0)
    opt.load_weights(folder / "in")
    opt.export(folder / "out/model.safetensors")
    return MODELS[name][1](model.eval(), 0, 0).item()


@pytest.mark.parametrize("by_accelerate", [False, True])
@pytest.mark.parametrize("name", ["gpt2", "llama, reentrant", "resnet"])
def test_a_model_on_the_meta_device_loads_and_exports(name, by_accelerate, tmp_path):
    model = make(name)
    MODELS[name][1](model, 1, 0)  # It moves the running means.
    model.save_pretrained(tmp_path / "in", max_shard_size="300KB")
    model.config.save_pretrained(tmp_path / "out")
    wanted = MODELS[name][1](model.eval(), 0, 0).item()
    assert (
        run(2, load_into_empty, name, tmp_path, by_accelerate)
        == [pytest.approx(wanted, rel=1e-6)] * 2
    )
    assert_close(type(model).from_pretrained(tmp_path / "out").state_dict(), model.state_dict(), 0)
