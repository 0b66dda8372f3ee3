"""Fine-tunes distilgpt2 on a text file, with transformers' Trainer and a DeepSpeed config.

    shardopt launch --num_processes 2 fine_tune_gpt2.py book.txt tuned

It is an ordinary script for DeepSpeed, with no line for shardopt.
"""

import argparse
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path)
parser.add_argument("output")
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--steps", type=int, default=40)
flags = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(flags.model)
tokens = tokenizer(flags.text.read_text("utf-8"), return_tensors="pt", verbose=False).input_ids[0]
rows = [{"input_ids": row, "labels": row} for row in tokens.split(64) if len(row) == 64]

arguments = TrainingArguments(
    flags.output,
    deepspeed=str(Path(__file__).with_name("zero3.json")),
    max_steps=flags.steps,
    per_device_train_batch_size=2,
    learning_rate=1e-4,
    logging_steps=5,
    save_strategy="no",
)
trainer = Trainer(AutoModelForCausalLM.from_pretrained(flags.model), arguments, train_dataset=rows)
trainer.train()
trainer.save_model()
