"""Usage: with_trainer.py --kind K --output_dir D [--deepspeed F]"""

import argparse
import json
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

parser = argparse.ArgumentParser()
for flag in "kind", "output_dir", "base", "deepspeed", "local_rank":
    parser.add_argument(f"--{flag}")
args = parser.parse_args()
common = {
    "output_dir": args.output_dir,
    "deepspeed": args.deepspeed,
    "max_steps": 4,
    "learning_rate": 1e-3,
    "adam_epsilon": 1e-5,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "bf16": False,
    "logging_steps": 1,
    "save_strategy": "no",
    "disable_tqdm": True,
    "use_cpu": not torch.cuda.is_available(),
}
torch.manual_seed(0)


def texts(length):
    return [
        "".join(f" w{each}" for each in row) for row in torch.randint(90, (32, length)).tolist()
    ]


def tokenizer():
    words = ["<pad>", "<eos>", "<unk>", *(f"w{each}" for each in range(93))]
    inner = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="<pad>", eos_token="<eos>"
    )


def seq2seq():
    arguments = transformers.Seq2SeqTrainingArguments(
        **common, eval_strategy="steps", eval_steps=2, predict_with_generate=True
    )
    sizes = {"d_model": 96, "d_kv": 16, "d_ff": 128, "num_layers": 2, "dropout_rate": 0}
    config = transformers.T5Config(vocab_size=96, decoder_start_token_id=0, **sizes)
    rows = [{"input_ids": row, "labels": row.flip(0)} for row in torch.randint(3, 96, (32, 8))]
    return transformers.Seq2SeqTrainer(
        transformers.T5ForConditionalGeneration(config),
        arguments,
        train_dataset=rows,
        eval_dataset=rows[:4],
        compute_metrics=lambda result: {"mean_token": float(result.predictions.mean())},
    )


def with_trl(kind, options, columns, **more):
    import trl
    from datasets import Dataset

    data = Dataset.from_dict({name: texts(5) for name in columns})
    if options.get("precompute_ref_log_probs"):  # The ranks then meet in its files.
        data = Dataset.from_generator(
            lambda rows=tuple(data): rows, cache_dir=f"{args.output_dir}.data"
        )
    return getattr(trl, f"{kind}Trainer")(
        args.base,
        args=getattr(trl, f"{kind}Config")(**common, **options),
        train_dataset=data,
        processing_class=tokenizer(),
        **more,
    )


def sft():
    from peft import LoraConfig

    return with_trl("SFT", {}, ["text"], peft_config=LoraConfig(target_modules="all-linear"))


SYNCED = {"sync_ref_model": True, "ref_model_sync_steps": 2, "beta": 0.5}


def dpo():
    return with_trl("DPO", SYNCED, ["prompt", "chosen", "rejected"])


def precomputed():
    return with_trl("DPO", {"precompute_ref_log_probs": True}, ["prompt", "chosen", "rejected"])


def grpo():
    def reward(completions, **_):
        return [float(each.count("1")) for each in completions]

    options = SYNCED | {"num_generations": 2, "max_completion_length": 5}
    return with_trl("GRPO", options, ["prompt"], reward_funcs=reward)


trainer = globals()[args.kind]()
trainer.train()
trainer.save_model()
if trainer.is_world_process_zero():
    keys = "loss", "grad_norm", "eval_loss", "eval_mean_token"
    log = [[row.get(key, 0) for key in keys] for row in trainer.state.log_history]
    Path(args.output_dir, "log.json").write_text(json.dumps(log))
    if (reference := getattr(trainer, "ref_model", None)) is not None:
        reference.save_pretrained(Path(args.output_dir, "reference"))
