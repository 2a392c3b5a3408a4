"""Identifies a user's training code by its result on a few steps of each loop."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from uuid import uuid4

import torch
from torch import Tensor

from bench.utils import hashing
from bench.utils.errors import describe_exception

logger = logging.getLogger(__name__)


@dataclass
class TrainingReplay:
    """A training run in which `Context.batches` yields at most four steps of each loop, and uses no checkpoint.

    Attributes:
        loop_digests: The hash of the arguments, the data and the final state of each loop.
        has_skipped_steps: Whether a loop was shortened. If not, the replay is a complete training run.
    """

    loop_digests: list[str] = field(default_factory=list)
    has_skipped_steps: bool = False

    def select_steps(self, step_count: int) -> list[int]:
        """Return the first two steps, the middle one and the last one of a loop of `step_count` steps."""
        steps = sorted(step for step in {0, 1, step_count // 2, step_count - 1} if 0 <= step < step_count)
        if len(steps) < step_count:
            self.has_skipped_steps = True
            torch.set_num_threads(1)  # The thread count affects rounding. `compute_digest` restores it.
        return steps

    def compute_digest(self, train: Callable[[], Mapping[str, Tensor]], device: torch.device) -> str:
        """Call `train`, whose context has this replay, and hash its loops and the tensors that it returns.

        Code that fails after steps were skipped cannot be identified, so it gets a digest that matches no other.
        """
        thread_count = torch.get_num_threads()
        try:
            with _use_deterministic_algorithms(device):
                tensors = train()
        except Exception as error:
            if not self.has_skipped_steps:
                raise
            logger.warning("The replay failed (%s), so no stored training is reused.", describe_exception(error))
            return uuid4().hex
        finally:
            torch.set_num_threads(thread_count)
        return hashing.hash_values(self.loop_digests, hashing.hash_tensors(tensors))


@contextmanager
def _use_deterministic_algorithms(device: torch.device) -> Iterator[None]:
    """Select reproducible CUDA kernels within the block. CPU kernels already are."""
    if device.type != "cuda" or torch.are_deterministic_algorithms_enabled():
        yield
        return
    benchmark, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
        torch.backends.cudnn.benchmark = benchmark
