"""Seeds that are derived from a key, such as a shard index, and so do not depend on what ran before."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive_seed(*key: int | str) -> int:
    """Return a 32-bit seed that depends only on `key`."""
    return int.from_bytes(hashlib.sha256(repr(key).encode()).digest()[:4], "big")


@contextmanager
def use_seed(device: torch.device, *key: int | str) -> Iterator[None]:
    """Seed torch, NumPy and `random` with `derive_seed(*key)` for a block, then restore their previous state."""
    seed = derive_seed(*key)
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        random.seed(seed)
        np.random.seed(seed)
        if device.type == "cpu":
            torch.default_generator.manual_seed(seed)
        else:
            torch.manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
