"""Five ways in which people fine-tune a text-to-image model with accelerate, scaled down."""

import gc
import json

import diffusers
import peft
import pytest
import safetensors.torch
import shardopt
import torch
import transformers
from diffusers.models.attention import FeedForward
from ranks import anonymous_bytes, outcomes, run
from shardopt.accelerate import Accelerator
from test_models import unet
from toy import assert_close, train_plainly, weights


class Pipeline(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.unet = unet()
        self.vae = diffusers.AutoencoderKL(
            block_out_channels=(8,), norm_num_groups=8
        ).requires_grad_(False)
        text = transformers.CLIPTextConfig(
            vocab_size=50,
            hidden_size=32,
            intermediate_size=64,
            num_hidden_layers=1,
            num_attention_heads=2,
            bos_token_id=0,
            eos_token_id=1,
        )
        self.text = transformers.CLIPTextModel(text).requires_grad_(False)
        self.noise = diffusers.DDPMScheduler()

    def loss(self, step, rank):
        torch.manual_seed(100 * step + rank)
        latents = (
            self.vae.encode(torch.randn(1, 3, 4, 4).to(self.vae.dtype)).latent_dist.sample().float()
        )
        noise, time = torch.randn_like(latents), torch.randint(1000, (1,))
        context = self.text(torch.randint(50, (1, 5)))[0]
        predicted = self.unet(self.noise.add_noise(latents, noise, time), time, context).sample
        return (predicted.float() - noise).square().mean()


def zero(stage, offload=False, **rest):
    cpu = {"device": "cpu"}
    offloads = {"offload_optimizer": cpu, "offload_param": cpu} if offload else {}
    return {"zero_optimization": {"stage": stage, "reduce_bucket_size": 2e8} | offloads} | rest


def adamw(params):
    return torch.optim.AdamW(params, lr=1e-3, eps=1e-3)


def warm_up(optimizer):
    return diffusers.optimization.get_constant_schedule_with_warmup(optimizer, 20)


def train(accelerator, pipeline, optimizer, steps, scheduler=None, clip=None):
    for step in steps:
        with accelerator.accumulate(pipeline.unet):
            accelerator.backward(pipeline.loss(step, accelerator.process_index))
            if clip and accelerator.sync_gradients:
                accelerator.clip_grad_norm_(pipeline.parameters(), clip)
            optimizer.step()
            if scheduler:
                scheduler.step()
            optimizer.zero_grad()


def masters(accelerator, *modules):
    return [
        accelerator.sharded_optimizer.master_weight(each)
        for module in modules
        for each in module.parameters()
    ]


def save_each_step(rank, folder, first, last):
    scale = {"enabled": True, "initial_scale_power": 8, "loss_scale_window": 2}
    accelerator = Accelerator(config=zero(2, fp16=scale), mixed_precision="fp16")
    pipeline = Pipeline()
    pipeline.unet.enable_gradient_checkpointing()
    optimizer = adamw(pipeline.unet.parameters())
    _, optimizer, scheduler = accelerator.prepare(pipeline.unet, optimizer, warm_up(optimizer))
    if first:
        accelerator.load_state(folder / str(first))
    for step in range(first, last):
        train(accelerator, pipeline, optimizer, [step], scheduler)
        accelerator.save_state(folder / str(step + 1))
    return (
        masters(accelerator, pipeline.unet),
        optimizer.sharded.loss_scale,
        scheduler.get_last_lr(),
    )


def test_a_resumed_run_in_fp16_has_the_bits_of_an_unbroken_one(tmp_path):
    unbroken = run(2, save_each_step, tmp_path, 0, 6)[0]
    assert unbroken[1:] == (256 * 2 * 2, [pytest.approx(1e-3 * 12 / 20)])
    assert_close(run(2, save_each_step, tmp_path, 4, 6)[0], unbroken, 0)


def train_two_networks(rank):
    accelerator = Accelerator(config=zero(3, offload=True, gradient_clipping=1.0))
    pipeline = Pipeline()
    pipeline.text.requires_grad_()
    optimizer = adamw([*pipeline.unet.parameters(), *pipeline.text.parameters()])
    _, _, optimizer = accelerator.prepare(pipeline.unet, pipeline.text, optimizer)
    train(accelerator, pipeline, optimizer, range(3))
    return masters(accelerator, pipeline.unet, pipeline.text)


def test_two_networks_train_under_one_norm():
    pipeline = Pipeline()
    pipeline.text.requires_grad_()
    trained = [*pipeline.unet.parameters(), *pipeline.text.parameters()]
    assert min(train_plainly([adamw(trained)], pipeline, range(3), 2, Pipeline.loss, clip=1)) > 1
    assert_close(run(2, train_two_networks)[0], [each.detach() for each in trained])


def save_lora(rank, folder, savers):
    accelerator = Accelerator(config=zero(2), mixed_precision="fp16", loss_scale={"initial": 256})
    pipeline = Pipeline()
    pipeline.unet.requires_grad_(False).add_adapter(
        peft.LoraConfig(r=4, target_modules=["to_q", "to_v"])
    )
    trained = {name: each for name, each in pipeline.unet.named_parameters() if each.requires_grad}
    _, optimizer = accelerator.prepare(pipeline.unet, adamw(trained.values()))
    train(accelerator, pipeline, optimizer, range(2))

    def save_adapter(models, weights, output):
        if accelerator.is_main_process:
            layers = peft.get_peft_model_state_dict(models[0])
            diffusers.StableDiffusionPipeline.save_lora_weights(output, layers)
            weights.pop()

    accelerator.register_save_state_pre_hook(save_adapter)
    if rank in savers:
        accelerator.save_state(folder)
    accelerator.wait_for_everyone()
    return {
        f"unet.{name.replace('.default', '')}": optimizer.sharded.master_weight(name)
        for name in trained
    }


@pytest.mark.parametrize("savers", [[0], [0, 1, 2]])
def test_a_save_on_one_rank_or_on_all_gives_the_whole_adapter(savers, tmp_path):
    adapter = run(3, save_lora, tmp_path, savers)[0]
    assert all(each.any() for each in adapter.values())
    assert_close(
        safetensors.torch.load_file(tmp_path / "pytorch_lora_weights.safetensors"), adapter, 0
    )


def launched_with(config, precision):
    """What `accelerate launch` makes of its YAML."""
    return {
        "ACCELERATE_USE_DEEPSPEED": "true",
        "ACCELERATE_DEEPSPEED_CONFIG_FILE": str(config),
        "ACCELERATE_MIXED_PRECISION": precision,
    }


def train_with_average(rank):
    accelerator = Accelerator(ema=0.9)
    pipeline = Pipeline()
    optimizer = adamw(pipeline.unet.parameters())
    *_, optimizer, scheduler = accelerator.prepare(
        pipeline.unet, pipeline.text, optimizer, warm_up(optimizer)
    )
    assert any("token_embedding" in " ".join(each) for each in optimizer.sharded.units.values())
    train(accelerator, pipeline, optimizer, range(6), scheduler, clip=1)
    with accelerator.gathered(ema=True):
        return weights(pipeline.unet), pipeline.loss(
            9, 0
        ).item() if accelerator.is_main_process else None


def test_a_frozen_encoder_is_sharded_beside_an_average_and_a_clash_of_precisions_is_named(tmp_path):
    path = tmp_path / "zero3.json"
    config = zero(3, offload=True, gradient_accumulation_steps=2, gradient_clipping="auto")
    path.write_text(json.dumps(config | {"bf16": {"enabled": True}}).replace("200000000.0", "2e8"))
    for error in outcomes(2, train_with_average, variables=launched_with(path, "fp16")):
        assert isinstance(error, shardopt.UsageError)
        assert all(each in str(error) for each in ("mixed_precision is fp16", "zero3.json", "bf16"))

    path.write_text(json.dumps(config))
    got, loss = run(4, train_with_average, variables=launched_with(path, "no"))[0]
    pipeline = Pipeline()
    optimizer = adamw(pipeline.unet.parameters())
    average = diffusers.training_utils.EMAModel(pipeline.unet.parameters(), decay=0.9)
    for step in range(3):
        optimizer.param_groups[0]["lr"] = (
            1e-3 * 4 * step / 20
        )  # accelerate steps it once for each rank.
        train_plainly(
            [optimizer],
            pipeline,
            [step],
            8,
            lambda _, step, each: pipeline.loss(2 * step + each // 4, each % 4),
            clip=1,
        )
        average.step(pipeline.unet.parameters())
    average.copy_to(pipeline.unet.parameters())
    assert_close(got, weights(pipeline.unet))
    assert loss == pytest.approx(pipeline.loss(9, 0).item(), rel=1e-4)


def settled_bytes(accelerator):
    gc.collect()  # Its first pass copies the pages that a forked process shares.
    accelerator.wait_for_everyone()
    return anonymous_bytes()


def measure_memory(rank, path):
    accelerator = Accelerator(config=path, gradient_accumulation_steps=4, mixed_precision="bf16")
    with torch.device("meta"):
        layers = torch.nn.ModuleList(FeedForward(192) for _ in range(64))
    before = settled_bytes(accelerator)
    _, optimizer = accelerator.prepare(layers, adamw(layers.parameters()))
    opt = optimizer.sharded
    opt.load_weights(path.with_name("weights.safetensors"))
    for _ in range(4):
        with accelerator.accumulate(layers):
            x = torch.ones(1, 192)
            for layer in layers:
                x = layer(x)
            accelerator.backward(x.sum())
            optimizer.step()
    assert opt.step_count == 1
    measured = settled_bytes(accelerator) - before
    accelerator.wait_for_everyone()
    return opt.memory().device_bytes, measured, opt.config


def test_stage_3_takes_less_memory_than_stage_2_and_the_command_line_wins(tmp_path):
    layers = torch.nn.ModuleList(FeedForward(192) for _ in range(64))
    safetensors.torch.save_file(layers.half().state_dict(), tmp_path / "weights.safetensors")
    planned, measured = [], []
    for stage in (2, 3):
        path = tmp_path / "accelerate.yaml"
        path.write_text(
            "distributed_type: DEEPSPEED\ndeepspeed_config:\n  zero_stage: "
            f"{stage}\n  gradient_accumulation_steps: 1\n"
        )
        results = run(6, measure_memory, path)
        planned.append(results[0][0])
        measured.append(sum(each[1] for each in results) / 6)
    assert planned[1] < 0.8 * planned[0]
    assert measured[0] - measured[1] == pytest.approx(planned[0] - planned[1], rel=0.1)
    assert measured == pytest.approx(planned, rel=0.25)
    assert "override" in results[0][2]
