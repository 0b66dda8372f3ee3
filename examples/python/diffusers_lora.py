"""Trains a LoRA for a Stable Diffusion U-Net on a folder of pictures that share one caption.

    shardopt launch --use_deepspeed --zero_stage 3 diffusers_lora.py MODEL pictures/ "my dog" lora/

The frozen text encoder is sharded with the U-Net. `pipeline.load_lora_weights` opens the result.
"""

import argparse
from pathlib import Path

import torch
from accelerate import Accelerator
from diffusers import DDPMScheduler, StableDiffusionPipeline
from peft import LoraConfig, get_peft_model_state_dict
from PIL import Image

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a name on the Hugging Face hub, or a folder")
parser.add_argument("pictures", type=Path)
parser.add_argument("caption")
parser.add_argument("output")
parser.add_argument("--steps", type=int, default=500)
flags = parser.parse_args()

accelerator = Accelerator()
torch.manual_seed(accelerator.process_index)
pipeline = StableDiffusionPipeline.from_pretrained(flags.model, safety_checker=None)
schedule = DDPMScheduler.from_config(pipeline.scheduler.config)
vae = pipeline.vae.requires_grad_(False).to(accelerator.device)
encoder, unet = pipeline.text_encoder.requires_grad_(False), pipeline.unet.requires_grad_(False)
unet.add_adapter(LoraConfig(r=4, target_modules=["to_q", "to_k", "to_v", "to_out.0"]))
unet.enable_gradient_checkpointing()
optimizer = torch.optim.AdamW([each for each in unet.parameters() if each.requires_grad], lr=1e-4)
unet, encoder, optimizer = accelerator.prepare(unet, encoder, optimizer)

side = unet.config.sample_size * pipeline.vae_scale_factor
pictures = [Image.open(path).convert("RGB") for path in sorted(flags.pictures.iterdir())]
pixels = pipeline.image_processor.preprocess(pictures, side, side).to(accelerator.device)
caption = pipeline.tokenizer(
    flags.caption, padding="max_length", truncation=True, return_tensors="pt"
)

for step in range(flags.steps):
    with accelerator.accumulate(unet):
        picture = pixels[torch.randint(len(pixels), (1,))]
        latents = vae.encode(picture).latent_dist.sample() * vae.config.scaling_factor
        noise = torch.randn_like(latents)
        time = torch.randint(schedule.config.num_train_timesteps, (1,), device=noise.device)
        context = encoder(caption.input_ids.to(noise.device))[0]
        predicted = unet(schedule.add_noise(latents, noise, time), time, context).sample
        is_noise = schedule.config.prediction_type == "epsilon"
        target = noise if is_noise else schedule.get_velocity(latents, noise, time)
        loss = (predicted.float() - target).square().mean()
        accelerator.backward(loss)
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(unet.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    if step % 50 == 0:
        accelerator.print(f"step {step:4}  loss {loss.item():.4f}")

if accelerator.is_main_process:
    adapter = get_peft_model_state_dict(accelerator.unwrap_model(unet))
    pipeline.save_lora_weights(flags.output, adapter)
