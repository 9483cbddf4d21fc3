"""As much of a CUDA installation as DeepSpeed's CUDA accelerator looks for. No kernel is compiled."""

import os
from pathlib import Path

import torch

RELEASE = "12.8"  # DeepSpeed compares it with what toolkit/bin/nvcc prints


def install() -> None:
    torch.version.cuda = RELEASE
    os.environ["CUDA_HOME"] = str(Path(__file__).with_name("toolkit"))
    os.environ["DS_ACCELERATOR"] = "cuda"
    # On a CUDA device, transformers would otherwise download compiled kernels, which this one cannot run.
    os.environ.setdefault("USE_HUB_KERNELS", "NO")
