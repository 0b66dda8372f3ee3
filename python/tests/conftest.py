import os
from pathlib import Path

# The fork server starts with the environment's path, and not with this process's.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])
)
os.environ.update(
    HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1", DS_ACCELERATOR="cpu", USE_HUB_KERNELS="0"
)
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # Or the fork server would start CUDA.
os.environ["NCCL_SOCKET_IFNAME"] = "lo"
if "SHARDOPT_TEST_DEVICE" not in os.environ:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
