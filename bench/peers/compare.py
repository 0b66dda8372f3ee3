#!/usr/bin/env python3
"""Runs shardopt's benchmarks and its peers in turns, and prints Markdown tables of the ratios.

Every case has fresh processes, and checks its answer before it is timed. A time is the median over
the passes, so that slow minutes of the machine fall on both sides.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

HERE = Path(__file__).parent
Figures = dict[str, float]
Case = Callable[[], Figures]


@dataclass
class Contest:
    work: str
    ours: dict[str, Case]
    peers: dict[str, Case]
    loss_tolerance: float = 0


def output_of(*command: object, **environment: str) -> str:
    words = [str(word) for word in command]
    done = subprocess.run(
        words, capture_output=True, text=True, env=os.environ | environment, check=False
    )
    if done.returncode != 0:
        raise SystemExit(f"{done.stderr}\nfailed: {' '.join(words)}")
    return done.stdout


def ours(program: Path, name: str) -> Figures:
    launcher = ["mpirun", "-np", "2"] if program.name.endswith("mpi") else []
    text = output_of(*launcher, program, f"--benchmark_filter=^{name}", "--benchmark_format=json")
    (result,) = json.loads(text)["benchmarks"]
    ms = result["real_time"] / (1e3 if result["time_unit"] == "us" else 1)
    return {"ms": ms} | {key: value for key, value in result.items() if key.endswith("MiB")}


def figures_of(script: str, *arguments: str) -> Figures:
    figures: Figures = json.loads(output_of(sys.executable, HERE / script, *arguments))
    return figures


sharded_peer = partial(figures_of, "sharded_step.py")
training = partial(figures_of, "train_step.py")
STAGES = {"stage 2": "shardopt2", "stage 3": "shardopt3"}
TRAINING_PEERS = {"ZeRO-3": "zero3", "FSDP2": "fsdp2"}
TRAINED = {"gpt2": "GPT-2 in fp32", "llama": "Llama in bf16, compiled", "lora": "LoRA in bf16"}


def adam_peer(*flags: str) -> Figures:
    command = [sys.executable, HERE / "torch_adamw.py", "--device=cpu", f"--parameters={64 << 20}"]
    return {"ms": float(output_of(*command, *flags, THP_MEM_ALLOC_ENABLE="1").split()[-1])}


def muon_peer(*flags: str) -> Figures:
    return {"ms": float(output_of(sys.executable, HERE / "torch_muon.py", *flags))}


def step_contest(programs: Path, stage: int) -> Contest:
    name, lean = f"step<so::Stage{stage}>", f"step<so::Stage{stage}, ?so::Bf16Lean>"
    peers: dict[str, Case] = {"DeepSpeed": partial(sharded_peer, f"zero{stage}")}
    if stage == 3:
        peers["FSDP2"] = partial(sharded_peer, "fsdp2")
    return Contest(
        f"Whole step, stage {stage}",
        {
            "threads": partial(ours, programs / "bench_step", name),
            "MPI": partial(ours, programs / "bench_step_mpi", name),
            "threads, lean": partial(ours, programs / "bench_step", lean),
            "MPI, lean": partial(ours, programs / "bench_step_mpi", lean),
        },
        peers,
    )


def training_contest(model: str) -> Contest:
    def cases(names: dict[str, str]) -> dict[str, Case]:
        return {name: partial(training, case, f"--model={model}") for name, case in names.items()}

    # Each peer rounds to bf16 at other places.
    tolerance = 1e-3 if model == "gpt2" else 0.05
    return Contest(f"Training {TRAINED[model]}", cases(STAGES), cases(TRAINING_PEERS), tolerance)


def list_contests(programs: Path) -> list[Contest]:
    update = partial(ours, programs / "bench_optimizer", "mixed_update<so::Adam>/threads:2")
    wide = partial(ours, programs / "bench_update", "update<so::bfloat16>/.*threads:2")
    scatter = partial(ours, programs / "bench_mpi", f"reduce_scatter/bytes:{64 << 20}/windows:1")
    return [
        *(step_contest(programs, stage) for stage in (1, 2, 3)),
        Contest(
            "Update, 64 Mi parameters",
            {"threads": update},
            {"fused AdamW": adam_peer, "DeepSpeedCPUAdam": partial(adam_peer, "--deepspeed")},
        ),
        Contest(
            "Update from fp32 gradients",
            {"threads": wide},
            {"DeepSpeedCPUAdam": partial(adam_peer, "--deepspeed", "--wide")},
        ),
        Contest(
            "Reduce-scatter, 64 MiB", {"MPI": scatter}, {"gloo": partial(sharded_peer, "gloo")}
        ),
        Contest(
            "Muon's step",
            {"threads": partial(ours, programs / "bench_step", "muon_step")},
            {"PyTorch in fp32": muon_peer},
        ),
        Contest(
            "Whole step, state on a disk",
            {"threads": partial(ours, programs / "bench_step", "disk_step")},
            {"DeepSpeed": partial(sharded_peer, "nvme")},
        ),
        *(training_contest(model) for model in TRAINED),
    ]


def measure(contest: Contest, passes: int) -> dict[str, Figures]:
    cases = contest.ours | contest.peers
    runs = [{name: case() for name, case in cases.items()} for _ in range(passes)]
    losses = [each["loss"] for run in runs for each in run.values() if "loss" in each]
    if losses and max(losses) - min(losses) > contest.loss_tolerance:
        raise SystemExit(f"wrong answer: the losses of '{contest.work}' differ: {runs}")
    return {
        name: {key: statistics.median(run[name][key] for run in runs) for key in runs[0][name]}
        for name in cases
    }


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_head(*cells: str) -> None:
    print_row(*cells)
    print("|" + "---|" * len(cells))


def print_times(contest: Contest, figures: dict[str, Figures]) -> None:
    fastest = min(figures[name]["ms"] for name in contest.peers)
    peers = ", ".join(f"{name} {figures[name]['ms']:.0f}" for name in contest.peers)
    for name in contest.ours:
        ms = figures[name]["ms"]
        print_row(contest.work, name, f"{ms:.1f}", peers, f"{fastest / ms:.1f}")


def print_memory(steps: list[dict[str, Figures]]) -> None:
    print_head("Peak MiB per rank", "Planned", "Threads", "MPI", "Threads, lean", "DeepSpeed")
    for stage, figures in enumerate(steps, 1):
        peer = sharded_peer(f"zero{stage}", "--goal=memory", "--rounds=2")
        peaks = [
            f["peak MiB"]
            for f in (figures["threads"], figures["MPI"], figures["threads, lean"], peer)
        ]
        print_row(f"Stage {stage}", *map(round, [figures["threads"]["planned MiB"], *peaks]))


def print_training_memory() -> None:
    print_head("Peak MiB per rank", *STAGES, *TRAINING_PEERS)
    for model in [*TRAINED, "t5", "mixtral", "clip", "unet", "vae"]:
        flags = f"--model={model}", "--goal=memory", "--rounds=1"
        cases = STAGES | (TRAINING_PEERS if model in TRAINED else {})
        peaks = [round(training(case, *flags)["peak MiB"]) for case in cases.values()]
        print_row(TRAINED.get(model, model), *peaks)


def draw(path: Path, contests: list[Contest], results: list[dict[str, Figures]]) -> None:
    from matplotlib import rcParams
    from matplotlib.figure import Figure

    rcParams.update({"svg.fonttype": "none", "font.family": "sans-serif", "font.size": 10})
    figure = Figure(figsize=(7.5, 12), layout="constrained")
    panels = figure.subplots(len(contests), height_ratios=[len(r) for r in results])
    for panel, contest, figures in zip(panels, contests, results, strict=True):
        bars = panel.barh(
            [f"shardopt, {name}" if name in contest.ours else name for name in figures],
            [each["ms"] for each in figures.values()],
            color=["#1f6feb" if name in contest.ours else "#afb8c1" for name in figures],
        )
        panel.bar_label(bars, fmt="%.0f ms", padding=3)
        panel.set_title(contest.work, loc="left", fontweight="bold", fontsize=10)
        panel.invert_yaxis()
        panel.margins(x=0.12)
        panel.set_xticks([])
        panel.tick_params(length=0)
        panel.spines[:].set_visible(False)
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", type=Path, help="the folder with the benchmarks")
    parser.add_argument("--passes", type=int, default=3)
    parser.add_argument("--chart", type=Path, help="an SVG or PNG file to draw the times into")
    arguments = parser.parse_args()

    contests = list_contests(arguments.programs)
    results = []
    print_head("Work", "Ranks", "shardopt, ms", "Peers, ms", "Times as fast")
    for contest in contests:
        results.append(measure(contest, arguments.passes))
        print_times(contest, results[-1])
    print()
    print_memory(results[:3])
    print()
    print_training_memory()
    if arguments.chart:
        draw(arguments.chart, contests, results)


if __name__ == "__main__":
    main()
