"""Our `Trainer` gives what transformers' own gives."""

import copy
import json
import sys
from functools import partial
from multiprocessing import get_context
from unittest import mock

import pytest
import shardopt
import torch
import transformers
from ranks import DEEPSPEED, outcomes, run
from shardopt import transformers as ours
from test_models import llama, with_lora
from toy import assert_close

#: The config in transformers' guide to DeepSpeed, in short.
AUTO = {
    "bf16": {"enabled": "auto"},
    "optimizer": {
        "type": "AdamW",
        "params": {"lr": "auto", "betas": "auto", "eps": "auto", "weight_decay": "auto"},
    },
    "zero_optimization": {
        "stage": 3,
        "reduce_bucket_size": "auto",
        "stage3_gather_16bit_weights_on_model_save": True,
    },
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
}
SCHEDULED = AUTO | {
    "scheduler": {
        "type": "WarmupDecayLR",
        "params": dict.fromkeys(
            ("warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"), "auto"
        )
        | {"warmup_type": "linear"},
    }
}
MODELS = {"llama": llama, "lora": with_lora(llama, ["q_proj"])}


def fine_tune(rank, folder, name, config, resume=None, settings=None, arguments_of=None):
    torch.manual_seed(0)
    model = MODELS[name]()
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(3, 96, (64, 8))]
    library = ours if config else transformers
    arguments = (arguments_of or library.TrainingArguments)(
        folder,
        **{
            "max_steps": 6,
            "save_steps": 3,
            "eval_steps": 3,
            "eval_strategy": "steps",
            "logging_steps": 1,
            "warmup_steps": 2,
            "per_device_train_batch_size": 2,
            "gradient_accumulation_steps": 2,
            "learning_rate": 1e-3,
            "adam_epsilon": 1e-4,
            "use_cpu": True,
            "disable_tqdm": True,
            "deepspeed": config,
        }
        | (settings or {}),
    )
    trainer = library.Trainer(model, arguments, train_dataset=data, eval_dataset=data[:6])
    trainer.train(resume)
    trainer.save_model(folder / "final")
    log = [
        [each.get(key, 0) for key in ("loss", "eval_loss", "grad_norm", "learning_rate")]
        for each in trainer.state.log_history[:-1]
    ]
    return torch.tensor(log)


def final(folder):
    from safetensors.torch import load_file

    return load_file(next((folder / "final").glob("*.safetensors")))


@pytest.mark.parametrize(
    ("name", "config", "settings"),
    [
        ("llama", AUTO, {}),
        (
            "llama",
            {"zero_optimization": {"stage": 2}},
            {"weight_decay": 0.1, "load_best_model_at_end": True},
        ),
        ("lora", {"zero_optimization": {"stage": 3}}, {"gradient_checkpointing": True}),
    ],
)
def test_training_logging_saving_and_resuming_match_the_original(name, config, settings, tmp_path):
    path = tmp_path / "config.json"
    path.write_text(json.dumps(config))
    wanted = run(2, fine_tune, tmp_path / "original", name, None, None, settings)[0]
    assert_close(
        run(2, fine_tune, tmp_path / "ours", name, str(path), None, settings)[0], wanted, 2e-4
    )  # It logs 4 decimals.
    assert_close(final(tmp_path / "ours"), final(tmp_path / "original"))

    run(
        2,
        fine_tune,
        tmp_path / "resumed",
        name,
        str(path),
        str(tmp_path / "ours/checkpoint-3"),
        settings,
    )
    assert_close(final(tmp_path / "resumed"), final(tmp_path / "ours"), 0)
    if (
        "optimizer" not in config
    ):  # The original has two param groups, and a config's optimizer one.
        run(
            2,
            fine_tune,
            tmp_path / "moved",
            name,
            str(path),
            str(tmp_path / "original/checkpoint-3"),
            settings,
        )
        assert_close(final(tmp_path / "moved"), final(tmp_path / "original"))


def test_the_scheduler_of_a_config_sets_the_rates(tmp_path):
    rates = run(
        2, fine_tune, tmp_path, "llama", SCHEDULED, None, {"eval_strategy": "no", "bf16": True}
    )[0][:, 3]
    # As with DeepSpeed, the log has the rate of the next step.
    assert rates.tolist() == pytest.approx([0, 5e-4, 1e-3, 7.5e-4, 5e-4, 2.5e-4])


def test_adafactor_and_the_compiler_give_what_the_original_gives(tmp_path):
    settings = {"optim": "adafactor", "eval_strategy": "no", "max_steps": 3}
    run(2, fine_tune, tmp_path / "original", "llama", None, None, settings)
    settings |= {"torch_compile": True, "torch_compile_backend": "aot_eager"}
    for graphs in run(2, count_graphs, tmp_path / "ours", settings):
        assert graphs > 0
    assert_close(final(tmp_path / "ours"), final(tmp_path / "original"))


def count_graphs(rank, folder, settings):
    """Those with a layer's activation function."""
    graphs = []
    counting = partial(torch.compile, backend=lambda graph, _: graphs.append(graph) or graph)
    with mock.patch("torch.compile", lambda model, **_: counting(model)):
        fine_tune(rank, folder, "llama", {"zero_optimization": {"stage": 3}}, None, settings)
    return sum("silu" in graph.code for graph in graphs)


def test_a_config_that_contradicts_the_arguments_is_refused(tmp_path):
    for error in outcomes(2, fine_tune, tmp_path, "llama", AUTO | {"gradient_clipping": 0.3}):
        assert isinstance(error, shardopt.UsageError)
        assert "gradient_clipping" in str(error)


def with_original_arguments(rank, folder, config, trainer, settings):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would be compiled.
    with mock.patch.object(ours, "Trainer", trainer):
        kind = transformers.TrainingArguments
        return fine_tune(rank, folder, "llama", config, None, settings, kind)


def run_with_deepspeed(ranks, *arguments):
    """In new processes, since transformers looks for it when it is imported."""
    with mock.patch.object(sys, "path", [*sys.path, DEEPSPEED]):
        return run(ranks, with_original_arguments, *arguments, context=get_context("spawn"))[0]


def test_the_original_arguments_serve_too(tmp_path):
    run(2, fine_tune, tmp_path / "ours", "llama", AUTO)
    run_with_deepspeed(2, tmp_path / "mixed", AUTO, ours.Trainer, None)
    assert_close(final(tmp_path / "mixed"), final(tmp_path / "ours"), 0)


@pytest.mark.parametrize("config", [SCHEDULED, AUTO])
def test_a_checkpoint_of_deepspeed_resumes_with_its_schedule(config, tmp_path):
    """With one rank, since on CPUs accelerate takes each of DeepSpeed's for the first."""
    config, settings = copy.deepcopy(config), {"eval_strategy": "no"}
    config["optimizer"]["params"]["torch_adam"] = True
    config["zero_optimization"] = {"stage": 2, "reduce_bucket_size": 10000}
    run_with_deepspeed(1, tmp_path / "old", config, transformers.Trainer, settings)
    checkpoint = str(tmp_path / "old/checkpoint-3")
    run(1, fine_tune, tmp_path / "new", "llama", config, checkpoint, settings)
    assert_close(final(tmp_path / "new"), final(tmp_path / "old"))
