"""`shardopt launch`. accelerate's launcher starts the ranks, each through `shardopt.run`."""

import argparse
import importlib.util
import json
import os
from pathlib import Path
from typing import Any

from shardopt import _private, _settings
from shardopt._native import UsageError
from shardopt.run import CONFIG_VARIABLE

if importlib.util.find_spec("accelerate") is None:
    raise UsageError(
        "launch needs accelerate: pip install accelerate. "
        "Or start the ranks yourself: torchrun --nproc-per-node N -m shardopt.run train.py"
    )
_private.require("accelerate.commands.launch")

import torch  # noqa: E402
import yaml  # noqa: E402
from accelerate.commands import launch as accelerate_launch  # noqa: E402

#: The flags that stand for keys of a YAML's deepspeed_config.
_DEEPSPEED_KEYS = [
    "deepspeed_config_file",
    "zero_stage",
    "gradient_accumulation_steps",
    "gradient_clipping",
    "offload_optimizer_device",
    "offload_param_device",
    "offload_optimizer_nvme_path",
    "offload_param_nvme_path",
    "zero3_init_flag",
]
_REFUSED = [
    "no_python",
    "tpu",
    "use_megatron_lm",
    "mpirun_hostfile",
    "deepspeed_hostfile",
    "deepspeed_inclusion_filter",
    "deepspeed_exclusion_filter",
    "hostfile",
]


def _parser() -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = accelerate_launch.launch_command_parser()
    parser.prog = "shardopt launch"
    parser.description = "Runs an accelerate or DeepSpeed job unchanged, sharded by shardopt."
    add = parser.add_argument_group("Arguments of the deepspeed command").add_argument
    add("--num_gpus", "--num_accelerators", type=int, help="The processes to start.")
    add("--include", "-i", help="The GPUs to use, as in localhost:0,1.")
    add("--exclude", "-e", help="The GPUs to leave out, in the same form.")
    add("--master_addr")
    add("--master_port", type=int)
    add("--num_nodes", type=int, help="It must be 1. For more, give --num_machines.")
    add("--hostfile", "-H", help=argparse.SUPPRESS)
    add("--no_local_rank", action="store_true", help="Does not pass --local_rank to the script.")
    return parser


def launch(arguments: list[str]) -> None:
    args = _parser().parse_args(arguments)
    is_for_accelerate = bool(args.config_file or args.num_processes or args.use_deepspeed)
    if not args.module and not Path(args.training_script).exists():
        raise UsageError(f"there is no script '{args.training_script}'")
    _take_deepspeed_flags(args)
    try:
        args, defaults, _ = accelerate_launch._validate_launch_command(args)
        args.num_processes, args.num_machines = int(args.num_processes), int(args.num_machines)
    except (ValueError, TypeError, AttributeError, OSError, yaml.YAMLError) as error:
        if args.config_file:  # Our reader names the line.
            _settings.read_config(args.config_file, {}, {}, 1)
        raise UsageError(f"accelerate refuses {args.config_file or 'this'}: {error}") from None
    _require_supported(args)
    if (config := _config_of(args, defaults)) is not None:
        _settings.read_config(config, {}, {}, args.num_processes)  # It names what we lack.
        os.environ[CONFIG_VARIABLE] = json.dumps(config)
    if args.use_deepspeed and str(args.gradient_accumulation_steps).isdigit():
        os.environ["ACCELERATE_GRADIENT_ACCUMULATION_STEPS"] = str(args.gradient_accumulation_steps)
    if args.use_deepspeed or not is_for_accelerate:  # As both launchers do for DeepSpeed.
        paths = [os.getcwd(), os.environ.get("PYTHONPATH", "")]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    if args.cpu or args.use_cpu:
        os.environ.update(ACCELERATE_USE_CPU="true", CUDA_VISIBLE_DEVICES="")
        args.gpu_ids = None

    own = [] if is_for_accelerate or args.no_local_rank else ["--local-rank"]
    own += ["-m"] if args.module else []
    args.training_script_args = [*own, args.training_script, *args.training_script_args]
    args.training_script, args.module = "shardopt.run", True
    is_distributed = args.num_processes > 1 or args.use_deepspeed or not is_for_accelerate
    args.use_fsdp = args.use_parallelism_config = False
    if is_distributed:
        args.master_addr = args.main_process_ip or "127.0.0.1"
        args.master_port = args.main_process_port or 29500
        accelerate_launch.multi_gpu_launcher(args)
    else:
        accelerate_launch.simple_launcher(args)


def _take_deepspeed_flags(args: argparse.Namespace) -> None:
    """Turns them into accelerate's."""
    if args.num_nodes not in (None, 1):
        raise UsageError(
            "--num_nodes must be 1. Run the command on each machine, with --num_machines, "
            "--machine_rank and --main_process_ip"
        )
    if sum(each is not None for each in (args.num_gpus, args.include, args.exclude)) > 1:
        raise UsageError("give only one of --num_gpus, --include and --exclude")
    if chosen := args.include or args.exclude:
        host, _, listed = chosen.partition(":")
        numbers = listed.split(",") if listed else []
        if host not in ("localhost", "127.0.0.1") or not all(map(str.isdigit, numbers)):
            raise UsageError(f"'{chosen}' must name GPUs of this machine, as in localhost:0,1")
        present = [str(each) for each in range(torch.cuda.device_count())]
        gpus = numbers or present if args.include else [g for g in present if g not in numbers]
        if not gpus:
            raise UsageError(f"'{chosen}' leaves no GPU")
        args.gpu_ids, args.num_gpus = ",".join(gpus), len(gpus)
    if args.num_gpus is not None and args.num_gpus != -1:
        args.num_processes = args.num_gpus
    args.main_process_ip = args.master_addr or args.main_process_ip
    accelerate_launch.logger.disabled = args.num_gpus is not None  # It lists its own flags.
    if args.master_port is not None:
        args.main_process_port = args.master_port


def _require_supported(args: argparse.Namespace) -> None:
    for name in _REFUSED:
        if getattr(args, name, None):
            raise UsageError(
                f"launch does not support {name}. It starts a Python script on this machine's GPUs "
                "or CPUs. For several machines, run it on each, with --machine_rank"
            )
    if args.num_processes < args.num_machines:
        raise UsageError(f"num_processes is {args.num_processes}, and each machine needs one")
    kind = args.deepspeed_multinode_launcher
    if args.use_deepspeed and args.num_machines > 1 and kind not in ("standard", "nossh"):
        raise UsageError(
            f"deepspeed_multinode_launcher is {kind or 'pdsh'}. Make it standard, "
            "and run the command on each machine, with --machine_rank"
        )


def _config_of(args: argparse.Namespace, defaults: Any) -> dict[str, Any] | None:
    """The sharding that the YAML and the flags ask for, in the form of a YAML."""
    if args.use_deepspeed:
        written = getattr(defaults, "deepspeed_config", None) or {}
        given = {
            key: getattr(args, key) for key in _DEEPSPEED_KEYS if getattr(args, key) is not None
        }
        if "deepspeed_config_file" in given:
            given["deepspeed_config_file"] = os.path.abspath(given["deepspeed_config_file"])
        settings = written | given or {"zero_stage": 2}
        config = {"distributed_type": "DEEPSPEED", "deepspeed_config": settings}
    elif args.use_fsdp:
        written = getattr(defaults, "fsdp_config", None) or {}
        given = {key: getattr(args, key) for key in args.nondefault if key.startswith("fsdp_")}
        config = {"distributed_type": "FSDP", "fsdp_config": written | given}
        config |= {"num_processes": args.num_processes, "num_machines": args.num_machines}
    elif defaults is not None and args.config_file is not None:
        config = {"distributed_type": "MULTI_GPU"}
    else:
        return None
    if args.use_parallelism_config:
        names = [name for name in vars(args) if name.startswith("parallelism_config_")]
        config["parallelism_config"] = {n: getattr(args, n) for n in names if n.endswith("_size")}
    return config | ({"mixed_precision": "fp8"} if args.mixed_precision == "fp8" else {})
