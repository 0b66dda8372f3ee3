"""Runs the examples of the README and the manual. tests/docs has those in C++."""

import contextlib
import json
import os
import re
import shlex
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import accelerate
import pytest
import shardopt
import torch
import torch.distributed as dist
import transformers
from commands import SHARDOPT, output_of
from ranks import cpu_only, run
from safetensors.torch import load_file
from test_unchanged import ELASTIC, run_launched
from toy import ADAM, Toy, assert_close, masters, toy_loss, train, train_plainly, weights

pytestmark = cpu_only
ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
FENCE = r"^```(\w*)\n(.*?)^```$"


class Block(NamedTuple):
    #: The page and the heading above it, as in a link.
    place: str
    language: str
    text: str


def anchor_of(heading):
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def blocks_of(page):
    anchor = ""
    for match in re.finditer(rf"{FENCE}|^#+ ([^\n]+)", page.read_text(), re.M | re.S):
        if match[3]:
            anchor = anchor_of(match[3])
        else:
            yield Block(f"{page.name}#{anchor}", match[1], match[2])


BLOCKS = [block for page in PAGES for block in blocks_of(page)]


def text_of(place, language):
    (text,) = [each.text for each in BLOCKS if (each.place, each.language) == (place, language)]
    return text


def prose_of(page):
    return re.sub(FENCE, "", page.read_text(), flags=re.M | re.S)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose_of(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (
            anchor and anchor not in map(anchor_of, re.findall("^#+ (.+)", prose_of(target), re.M))
        ):
            broken.append(link)
    assert not broken


def test_each_block_of_another_language_is_used_here():
    assert [each[:2] for each in BLOCKS if each.language not in ("python", "sh", "cpp")] == [
        ("configs.md#configs", "json"),
        ("guide.md#installing", "cmake"),
        ("integrations.md#integrations", "yaml"),
        ("memory.md#memory", "text"),
    ]


def test_the_cmake_lines_are_those_of_the_packaging_test():
    consumer = (ROOT / "tests/packaging/consumer/CMakeLists.txt").read_text()
    text = text_of("guide.md#installing", "cmake")
    assert re.search(r"find_package\(shardopt .*REQUIRED COMPONENTS", consumer)
    assert text.startswith("find_package(shardopt REQUIRED COMPONENTS checkpoint)")
    assert re.findall(r"shardopt::(\w+)", text) == ["shardopt", "checkpoint"]
    assert (ROOT / "tests/packaging/consumer/use_checkpoint.cpp").exists()


def gpt2():
    torch.manual_seed(0)
    dropouts = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
    sizes = {"vocab_size": 64, "n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 8}
    config = transformers.GPT2Config(bos_token_id=0, eos_token_id=0, **sizes, **dropouts)
    return transformers.GPT2LMHeadModel(config)


TOKENS = torch.arange(16).view(2, 8)
BATCH = {"input_ids": TOKENS, "labels": TOKENS}
ROWS = [{"input_ids": row, "labels": row} for row in TOKENS.repeat(8, 1)]
TRAINER_SCRIPT = """
import argparse, transformers

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=1e-3)
parser.add_argument("--deepspeed")
flags = parser.parse_args()
arguments = transformers.TrainingArguments("out", learning_rate=flags.lr, deepspeed=flags.deepspeed)
model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
rows = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 16
assert transformers.Trainer(model, arguments, train_dataset=rows).train().global_step == 3
"""


def write_models(_):
    for name in "distilbert/distilgpt2", "Llama-2-7b":
        gpt2().save_pretrained(name)
    config = transformers.GPT2Config(architectures=["GPT2LMHeadModel"])
    config.save_pretrained("openai-community/gpt2")
    opt = shardopt.shard(model := Toy())
    train(opt, model, range(2))
    opt.save("run")
    opt.export("model.safetensors")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """What the examples take to exist."""
    folder = tmp_path_factory.mktemp("files")
    (folder / "zero3.json").write_text(text_of("configs.md#configs", "json"))
    (folder / "zero3.yaml").write_text(text_of("integrations.md#integrations", "yaml"))
    (folder / "train.py").write_text(TRAINER_SCRIPT)
    shutil.copytree(ROOT / "tests/shapes", folder / "tests/shapes")
    with contextlib.chdir(folder):
        run(1, write_models)
    return folder


@pytest.fixture
def among_files(files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "files"))


# Python.

#: By place: the ranks, and a function that gives the block its names and checks what it did.
EXAMPLES = {}


def example(place, ranks=2):
    def register(function):
        EXAMPLES[place] = ranks, function
        return function

    return register


def run_example(_, place):
    def block(**given):
        names = {"accelerate": accelerate, "shardopt": shardopt, "torch": torch} | given
        names["transformers"] = transformers
        exec(compile(text_of(place, "python"), place, "exec"), names)
        return SimpleNamespace(**names)

    EXAMPLES[place][1](block)


@pytest.mark.parametrize("place", [each.place for each in BLOCKS if each.language == "python"])
@pytest.mark.usefixtures("among_files")
def test_python(place):
    assert place in EXAMPLES, "this block needs a function that runs it"
    run(EXAMPLES[place][0], run_example, place, variables=ELASTIC)


@example("README.md#in-pytorch", ranks=1)
def quickstart(block):
    assert block().loss < 0.05


@example("python.md#pytorch")
def fine_tuning(block):
    assert block(loader=[BATCH] * 3).result.step == 3
    tuned = gpt2()
    assert not tuned.load_state_dict(load_file("tuned/model.safetensors"), False).unexpected_keys
    assert tuned(**BATCH).loss < gpt2()(**BATCH).loss


@example("python.md#ordinary-pytorch")
def own_optimizer(block):
    plain = block(model=gpt2(), batch=BATCH, shardopt=SimpleNamespace(shard=lambda *_, **__: None))
    sharded = block(model=gpt2(), batch=BATCH)
    assert_close(sharded.norm, plain.norm)
    assert_close(sharded.model.lm_head.weight, plain.model.lm_head.weight)


@example("python.md#groups-frozen-networks-and-the-moving-average")
def groups(block):
    unet, losses = Toy(), []
    wanted = toy_loss(unet, 0, 0)
    matrices = [each for each in unet.blocks.parameters() if each.ndim == 2]
    opt = block(
        unet=unet,
        text_encoder=Toy(),
        matrices=matrices,
        others=[each for each in unet.parameters() if each not in set(matrices)],
        validate=lambda model: losses.append(toy_loss(model, 0, 0)),
    ).opt
    assert [each["rule"] for each in opt.param_groups] == ["muon", "adamw"]
    assert_close(losses, [wanted])


@example("python.md#a-model-that-does-not-fit-on-one-rank")
def meta_device(block):
    made = block(config=gpt2().config)
    assert_close(masters(made.opt, made.model), weights(gpt2()), 0)


@example("python.md#tensor-parallelism", ranks=4)
def tensor_parallelism(block):
    from test_tensor_parallel import Net, loss_of
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import parallel

    made = block(
        model=Net(), device_type="cpu", init_device_mesh=init_device_mesh, **vars(parallel)
    )
    assert (made.opt.rank, made.opt.world_size) == (dist.get_rank() // 2, 2)
    made.opt.backward(loss_of(made.model, 0))
    loss_of(plain := Net(), 0).backward()
    norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 1)
    assert made.opt.step().grad_norm == pytest.approx(float(norm), rel=1e-5)


@example("python.md#to-and-from-fsdp2")
def from_fsdp2(block):
    import torch.distributed.checkpoint as dcp
    from test_distributed_checkpoint import go_on, toy
    from torch.distributed.checkpoint import state_dict

    go_on(None, torch.optim.AdamW, None, Path(), range(1))
    model, wanted = toy(), toy()
    train_plainly([torch.optim.AdamW(wanted.parameters(), **ADAM)], wanted, range(1), 1)
    if dist.get_rank() == 0:
        os.rename("1", "fsdp_run")
    optimizer = shardopt.shard(model, stage=3)
    block(model=model, optimizer=optimizer, dcp=dcp, **vars(state_dict))
    assert_close(masters(optimizer, model), weights(wanted))
    assert optimizer.moment("embed.weight", "exp_avg").any()


@example("integrations.md#accelerate")
def with_accelerate(block):
    def train_all(accelerator, model, optimizer, loader):
        for tokens in loader:
            accelerator.backward(model(tokens))
            optimizer.step()
            optimizer.zero_grad()

    model, loader = Toy(), torch.utils.data.DataLoader(TOKENS.repeat(2, 1))
    optimizer = torch.optim.AdamW(model.parameters())
    made = block(model=model, optimizer=optimizer, loader=loader, train=train_all)
    assert is_at_stage_3(model) and model(TOKENS) < Toy()(TOKENS)
    if made.accelerator.is_main_process:
        assert any(Path("checkpoint").iterdir())


@example("integrations.md#trainer")
def with_trainer(block):
    model = block(rows=ROWS).model
    assert is_at_stage_3(model) and model(**BATCH).loss < gpt2()(**BATCH).loss


@example("integrations.md#lightning")
def with_lightning(block):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.toy = Toy()

        def training_step(self, batch):
            assert is_at_stage_3(self.toy)
            return self.toy(batch)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    trainer = block(lightning=lightning).trainer
    trainer.fit(module := Module(), torch.utils.data.DataLoader(TOKENS.repeat(2, 1)))
    assert trainer.global_step == 2 and module.toy(TOKENS) < Toy()(TOKENS)


def is_at_stage_3(model):
    from shardopt._model import owners_of

    return [each.settings.stage for each in owners_of([model])] == [3]


@example("launching.md#8-bit-gathers")
def int8_gathers(block):
    from test_offload import in_8_bits

    model = torch.nn.Linear(70, 3, bias=False)
    wanted = in_8_bits(model.weight)
    dist.init_process_group("gloo")
    dist.broadcast(wanted, 0)
    block(model=model)
    assert_close(model(torch.eye(70)).T, wanted, 0)


@example("memory.md#offload-to-a-disk")
def disk_offload(block):
    on_disk, in_memory = block(model=Toy()), shardopt.shard(model := Toy(), stage=3)
    train(on_disk.opt, on_disk.model, range(2))
    train(in_memory, model, range(2))
    assert_close(masters(on_disk.opt, on_disk.model), masters(in_memory, model), 0)
    assert on_disk.opt.memory().disk_bytes > 0 and not any(Path("scratch").iterdir())


@example("checkpoints.md#checkpoints")
def resuming(block):
    """It starts afresh, where the other examples find a run."""
    os.makedirs("own", exist_ok=True)
    os.chdir("own")
    for step in 1, 2:
        opt = shardopt.shard(model := Toy())
        scheduler = torch.optim.lr_scheduler.StepLR(opt, 1, 0.5)

        def one_step(opt, scheduler, model=model):
            train(opt, model, [opt.step_count], scheduler=scheduler)

        block(opt=opt, scheduler=scheduler, train=one_step)
        assert (opt.step_count, scheduler.last_epoch) == (step, step)
        assert opt.param_groups[0]["lr"] == 1e-3 / 2**step
    name = "blocks.0.up.weight"
    assert_close(load_file("tuned/model.safetensors")[name], opt.master_weight(name), 0)


@example("reference.md#looking-into-a-step")
def norms(block):
    opt, logged = shardopt.shard(model := gpt2()), {}
    opt.backward(model(**BATCH).loss)
    made = block(opt=opt, model=model, log=lambda name, norm, _: logged.update({name: norm}))
    (plain := gpt2())(**BATCH).loss.backward()
    wanted = {name: float(each.grad.norm()) for name, each in plain.named_parameters()}
    assert logged == pytest.approx(wanted, rel=1e-4)
    assert made.waited.update > 0


# The shell.

#: By their start, the commands that take too long here: a file that runs one, and its words there.
ELSEWHERE = {
    "sudo apt install ": ("tests/packaging/fresh_debian.sh", "s/^sudo apt install //p"),
    "pip install ": ("tests/packaging/fresh_debian.sh", "pip install --quiet git+file:"),
    "tools/run demo": ("tests/packaging/fresh_debian.sh", "tools/run demo"),
    "tools/run test": (".ci/run", "tools/run test"),
    "tools/run python": (".ci/run", "tools/run python"),
    "tools/run lint": (".ci/run", "tools/run lint"),
    "torchrun --nproc-per-node 2 train.py": ("python/tests/test_launching.py", "*torchrun(), path"),
}
#: By their start, what the others print.
PRINTS = {
    "shardopt config zero3.json": "zero_optimization.stage",
    "shardopt plan tests/shapes/sd15-unet.tsv": text_of("memory.md#memory", "text"),
    "shardopt plan tests/shapes/llama2-7b.tsv": "off machine",
    "shardopt plan openai-community/gpt2": "124439808 parameters",
    "shardopt plan model.safetensors --ranks 8": "reads and writes a file",
    "shardopt plan model.safetensors --ranks 4": "fits",
    "shardopt inspect": "blocks.0.up.weight",
    "shardopt verify": "intact",
    "shardopt export": "model.safetensors",
}
COMMANDS = {
    " ".join(shlex.split(line, comments=True))
    for each in BLOCKS
    if each.language == "sh"
    for line in each.text.splitlines()
}


def started_by_launch(_, arguments):
    """Returns the ranks, the arguments and the variables that it would give torchrun."""
    from accelerate.commands import launch
    from shardopt import _launcher

    before, started = dict(os.environ), []
    launch.multi_gpu_launcher = started.append
    _launcher.launch(arguments)
    (args,) = started
    assert (args.module, args.training_script) == (True, "shardopt.run")
    return args.num_processes, args.training_script_args, dict(os.environ.items() - before.items())


def check_launch(ranks, arguments, variables):
    """The ranks are forked, since new ones would each take seconds to import."""
    index = arguments.index("train.py")
    flags, script = arguments[:index], [Path("train.py").absolute(), *arguments[index + 1 :]]
    for sharded in run(ranks, run_launched, flags, *script, variables=ELASTIC | variables):
        assert set(sharded) == {("GPT2LMHeadModel", 3)}


def plan_of_model(_, arguments):
    from shardopt import _command

    with open("output", "w") as file:
        os.dup2(file.fileno(), 1)
    sys.argv = ["shardopt", *arguments]
    assert _command.main() == 0
    return Path("output").read_text()


def entry_for(command, table):
    return next((each for start, each in table.items() if command.startswith(start)), None)


@pytest.mark.parametrize("command", sorted(COMMANDS))
@pytest.mark.usefixtures("among_files")
def test_shell(command):
    arguments = command.split()[1:]
    if found := entry_for(command, ELSEWHERE):
        assert found[1] in (ROOT / found[0]).read_text()
    elif command.startswith("shardopt launch"):
        check_launch(*run(1, started_by_launch, arguments[1:])[0])
    elif command.startswith("torchrun"):
        from torch.distributed.run import parse_args

        args = parse_args(arguments)
        assert (args.module, args.training_script) == (True, "shardopt.run")
        check_launch(int(args.nproc_per_node), args.training_script_args, {})
    else:
        wanted = entry_for(command, PRINTS)
        assert wanted, "this command needs an entry in PRINTS or ELSEWHERE"
        if Path(arguments[1], "config.json").exists():  # It needs transformers.
            assert wanted in run(1, plan_of_model, arguments)[0]
        else:
            assert wanted in output_of(*SHARDOPT, *arguments)


def test_the_estimates_of_traffic_are_the_plans():
    rows = re.findall(r"^\| (llama2-.*) \|$", (ROOT / "docs/launching.md").read_text(), re.M)
    assert rows
    for model, ranks, shard_size, *figures in (row.split(" | ") for row in rows):
        flags = [f"--ranks={ranks}", f"--shard-size={shard_size}", "--ranks-per-machine=8"]
        flags += ["--stage=3", "--offload=none", "--accumulation=4", "--json"]
        plan = json.loads(output_of(*SHARDOPT, "plan", ROOT / f"tests/shapes/{model}.tsv", *flags))
        gibibytes, gigabytes = plan["device_bytes"] / 2**30, plan["between_machines_bytes"] / 1e9
        wanted = [round(gibibytes, 1), round(gigabytes), round(gigabytes / 50, 1)]
        assert list(map(float, figures)) == wanted
