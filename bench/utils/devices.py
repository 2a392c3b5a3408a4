"""Device selection, timing and floating-point precision."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from operator import attrgetter

import torch

from bench.utils.errors import UsageError

FP32_BACKENDS = ("cuda.matmul", "cudnn.conv", "cudnn.rnn", "mkldnn.matmul", "mkldnn.conv", "mkldnn.rnn")
"""The members of `torch.backends` that can lower the precision of float32 operations."""


def select_device(name: str) -> torch.device:
    """Return the device for `name`, which is `auto`, `cpu`, `cuda`, `cuda:N` or `mps`.

    Raises:
        UsageError: If `name` is unknown, or the device is not available.
    """
    name = name.strip().lower()
    if name == "auto":
        name = _detect_device_type()
    if not re.fullmatch(r"cpu|mps|cuda(:(0|[1-9]\d*))?", name):
        raise UsageError(f"unknown device {name!r}. Choices: auto, cpu, cuda, cuda:N, mps.")
    if name.startswith("cuda"):
        index = 0 if name == "cuda" else int(name.removeprefix("cuda:"))
        device_count = torch.cuda.device_count()
        if index >= device_count:
            raise UsageError(f"there is no GPU {name}: torch detects {device_count} CUDA devices. Try --device cpu.")
        return torch.device("cuda", index)
    if name == "mps" and not torch.backends.mps.is_available():
        raise UsageError("there is no Apple GPU (mps). Try --device cpu.")
    return torch.device(name)


def _detect_device_type() -> str:
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else "cpu"


def get_synchronized_time(device: torch.device) -> float:
    """Wait for the queued work of `device`, and return a monotonic time in seconds."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def is_gpu_tuned(device: torch.device) -> bool:
    """Return whether to use the CUDA optimizations. They are opt-in, because they have not run on a real GPU."""
    return device.type == "cuda" and os.environ.get("BENCH_TUNE_GPU") == "1"


def get_min_batch_size(device: torch.device) -> int:
    """Return the batch size below which a pass on `device` is no faster."""
    return 2000 if is_gpu_tuned(device) else 1


def has_bfloat16(device: torch.device) -> bool:
    """Return whether `device` computes in bfloat16 natively."""
    return is_gpu_tuned(device) and torch.cuda.get_device_capability(device) >= (8, 0)


def use_mixed_precision(device: torch.device) -> AbstractContextManager[object]:
    """Autocast to bfloat16 if `device` supports it. This is precise enough for gradients, but never for scoring."""
    return torch.autocast(device.type, torch.bfloat16, has_bfloat16(device), cache_enabled=False)


@contextmanager
def override_flags(backend: object, **flags: object) -> Iterator[None]:
    """Set attributes of a `torch.backends` object for a block, then restore them.

    The backends' own `flags` managers read `allow_tf32`, which raises once anyone has set `fp32_precision`.
    """
    with ExitStack() as stack:
        for name, value in flags.items():
            stack.callback(setattr, backend, name, getattr(backend, name))
            setattr(backend, name, value)
        yield


@contextmanager
def use_full_precision(device: torch.device) -> Iterator[None]:
    """Compute in IEEE float32, with no autocast, TF32 or bfloat16 products, whatever the caller or a model has set."""
    with ExitStack() as stack:
        stack.enter_context(torch.autocast(device.type, enabled=False))
        stack.enter_context(override_flags(torch.backends.cudnn, benchmark=False, deterministic=True))
        for backend in FP32_BACKENDS:
            stack.enter_context(override_flags(attrgetter(backend)(torch.backends), fp32_precision="ieee"))
        yield
