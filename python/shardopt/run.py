"""Runs a script as one rank of a job, with shardopt in DeepSpeed's place.

    torchrun --nproc-per-node 8 -m shardopt.run [--config FILE] train.py --lr 1e-4

`shardopt launch` starts its ranks in this way.
"""

import argparse
import os
import runpy
import sys
from pathlib import Path
from typing import Any

from shardopt import _environment, _stand_ins

#: The launcher's config: a file's path, or JSON.
CONFIG_VARIABLE = "SHARDOPT_CONFIG"


def main() -> None:
    parser = argparse.ArgumentParser("python -m shardopt.run", allow_abbrev=False)
    parser.add_argument("--config", help="a DeepSpeed or accelerate file, for a script with none")
    parser.add_argument("--local-rank", action="store_true", help="pass it, as deepspeed does")
    parser.add_argument("-m", "--module", action="store_true", help="the script is a module")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="the script and its arguments")
    args = parser.parse_args()
    if not args.script or not (args.module or Path(args.script[0]).exists()):
        parser.error(f"there is no script {' '.join(args.script[:1])}")
    if args.config is not None:
        os.environ[CONFIG_VARIABLE] = os.path.abspath(args.config)
    if args.local_rank:
        _pass_local_rank()

    _environment.follow_launcher()
    _stand_ins.install()
    sys.argv = args.script
    if args.module:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = str(Path(sys.argv[0]).resolve().parent)
        runpy.run_path(sys.argv[0], run_name="__main__")
    job = sys.modules.get("shardopt._job")
    if os.environ.get("RANK", "0") == "0" and not (job and job.has_sharded):
        print(
            "shardopt: nothing was sharded. The script gave no model to accelerate, Trainer, "
            "Lightning's DeepSpeed strategy or deepspeed.initialize",
            file=sys.stderr,
        )


def _pass_local_rank() -> None:
    """Only to a parser that takes it, since the script may not be one for `deepspeed`."""
    parse = argparse.ArgumentParser.parse_known_args

    def parse_with_rank(
        self: argparse.ArgumentParser, args: Any = None, namespace: Any = None
    ) -> Any:
        if args is None and "--local_rank" in self.format_usage():
            args = [f"--local_rank={os.environ.get('LOCAL_RANK', 0)}", *sys.argv[1:]]
        return parse(self, args, namespace)

    argparse.ArgumentParser.parse_known_args = parse_with_rank  # type: ignore[method-assign]


if __name__ == "__main__":
    main()
