"""Readies each Python that has this folder on its path for the tests on a GPU."""

import ctypes
import importlib.util
import os
import sys
from pathlib import Path

if "RANK" in os.environ:
    # A launcher's ranks share one GPU, which NCCL allows if it takes them for different hosts.
    os.environ.update(NCCL_HOSTID=os.environ["RANK"], LOCAL_RANK="0")

if "GPUSIM_FOLDER" in os.environ:
    # The stand-ins come first. NVIDIA's libraries supply the other names that PyTorch links.
    _nvidia = Path(importlib.util.find_spec("nvidia").submodule_search_locations[0])
    for _name in ("libcudart", "libnccl", "libcuda", "libcublas"):
        for _path in [
            *Path(os.environ["GPUSIM_FOLDER"]).glob(f"{_name}.so.*"),
            *_nvidia.glob(f"*/lib/{_name}.so.*"),
        ]:
            ctypes.CDLL(_path, ctypes.RTLD_GLOBAL)
    sys.modules["triton"] = None  # Its kernels cannot run there.

    import host_kernels

    host_kernels.install()
