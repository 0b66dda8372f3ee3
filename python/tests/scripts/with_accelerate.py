"""Has the habits of diffusers' examples. Usage: with_accelerate.py FOLDER STEPS [CHECKPOINT]"""

import copy
import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from diffusers.training_utils import EMAModel
from toy import ADAM, Block, Toy, tokens

folder, steps = Path(sys.argv[1]), int(sys.argv[2])
accelerator = Accelerator(gradient_accumulation_steps=2)
model, critic, frozen = Toy(), Block(), Block().requires_grad_(False)
del model.spare
average, by_hand = EMAModel(model.parameters(), decay=0.9), copy.deepcopy(critic)
average.to(accelerator.device)
by_hand.to(accelerator.device)
trained = [*model.parameters(), *critic.parameters()]
optimizer = torch.optim.AdamW(trained, **ADAM)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)
model, critic, optimizer, scheduler = accelerator.prepare(model, critic, optimizer, scheduler)
frozen = accelerator.prepare_model(frozen, evaluation_mode=True)


def save_hook(models, weights, output):
    if accelerator.is_main_process:
        states = [accelerator.unwrap_model(each).state_dict() for each in models]
        torch.save([states, average.state_dict(), by_hand.state_dict()], Path(output, "own.pt"))
        weights.clear()


def load_hook(models, given):
    states, average_state, by_hand_state = torch.load(Path(given, "own.pt"), "cpu")
    average.load_state_dict(average_state)
    average.to(accelerator.device)
    by_hand.load_state_dict(by_hand_state)
    while models:
        accelerator.unwrap_model(models.pop()).load_state_dict(states.pop())


def validate():
    average.store(model.parameters())
    average.copy_to(model.parameters())
    with torch.no_grad():
        loss = accelerator.unwrap_model(model).to(accelerator.device)(tokens(99, 0)).item()
    average.restore(model.parameters())
    return loss


accelerator.register_save_state_pre_hook(save_hook)
accelerator.register_load_state_pre_hook(load_hook)
first = 0
if checkpoint := sys.argv[3:]:
    accelerator.load_state(checkpoint[0])
    first = int(checkpoint[0].rpartition("-")[2])

validation = []
for index in range(2 * first, 2 * steps):
    with accelerator.accumulate(model, critic):
        batch = tokens(index, accelerator.process_index).to(accelerator.device)
        features = frozen(batch.float().sin().unsqueeze(-1).expand(-1, -1, 24).cumsum(-1))
        accelerator.backward(model(batch) + critic(features).square().mean())
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(trained, 0.5)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad(set_to_none=False)
    if not accelerator.sync_gradients and accelerator.is_main_process:
        accelerator.save_state(folder / "amid")
    if accelerator.sync_gradients:
        average.step(model.parameters())
        with torch.no_grad():
            for slow, fast in zip(by_hand.parameters(), critic.module.parameters(), strict=True):
                slow.lerp_(fast, 0.25)
        if accelerator.is_main_process and (step := (index + 1) // 2) % 2 == 0:
            accelerator.save_state(folder / f"checkpoint-{step}")
            validation.append(validate())

accelerator.wait_for_everyone()
if accelerator.is_main_process:
    result = [each.module.state_dict() for each in (model, critic)]
    result += [average.shadow_params, by_hand.state_dict(), torch.tensor(validation[-1])]
    torch.save(result, folder / "result.pt")
accelerator.end_training()
