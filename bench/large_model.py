"""Prints each rank's peak memory while it loads a model, trains a LoRA on it, and saves it.

python bench/large_model.py FOLDER        # Writes a Llama with random weights there.
shardopt launch --use_deepspeed --zero_stage 3 --num_processes 4 bench/large_model.py FOLDER
"""

import os
import resource
import sys
from pathlib import Path

import accelerate
import peft
import torch
import transformers

folder = Path(sys.argv[1])
if "RANK" not in os.environ:
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 20}
    config = transformers.LlamaConfig(**sizes, tie_word_embeddings=True)
    transformers.LlamaForCausalLM(config).save_pretrained(folder / "base")
    sys.exit()


def report(stage: str) -> None:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"rank {accelerator.process_index}: at most {peak:.2f} GiB until {stage}", flush=True)


accelerator = accelerate.Accelerator()
model = transformers.AutoModelForCausalLM.from_pretrained(folder / "base")
accelerator.print(f"the weights take {4 * model.num_parameters() / 2**30:.2f} GiB")
report("it is loaded")
model.save_pretrained(folder / "saved")
report("it is saved")
model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "v_proj"]))
optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad])
model, optimizer = accelerator.prepare(model, optimizer)
tokens = torch.arange(16, device=accelerator.device)[None]
accelerator.backward(model(tokens, labels=tokens).loss)
optimizer.step()
report("a step of LoRA")
