"""Replays a repeated step as a CUDA graph, so that a small network does not leave the GPU waiting for Python.

A replay runs no Python. A step must therefore update tensors in place and sample its random numbers on the device.
"""

import logging
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from bench.utils import devices

logger = logging.getLogger(__name__)


TRAINING_WARM_UP_COUNT = 3
MIN_REPLAY_COUNT = 8
"""A step that repeats fewer times saves less time than its capture costs."""


def build_training_step(step: Callable[..., None], device: torch.device) -> Callable[..., None]:
    """Return `step` in mixed precision. A tuned GPU captures it once its argument shapes are stable, and replays it."""

    def run_step(*arguments: Any) -> None:
        with devices.use_mixed_precision(device), devices.override_flags(torch.backends.cudnn, benchmark=True):
            step(*arguments)

    def report_synchronization(location: str) -> None:
        logger.warning("Training is slower than it could be: %s synchronizes the CPU with the GPU.", location)

    if not devices.is_gpu_tuned(device):
        return run_step
    return _GraphedStep(run_step, device, TRAINING_WARM_UP_COUNT, report_synchronization)


def repeat_step(step: Callable[[], object], count: int, device: torch.device) -> None:
    """Call `step` `count` times, as a CUDA graph where that is faster."""
    if devices.is_gpu_tuned(device) and count >= MIN_REPLAY_COUNT and not torch.cuda.is_current_stream_capturing():
        step = _GraphedStep(step, device, warm_up_count=1)
    for _ in range(count):
        step()


@cache
def _get_capture_resources(device: torch.device) -> tuple[torch.cuda.Stream, torch.cuda.MemPool]:
    """Return the stream and memory pool that all graphs on `device` share, so that reserved memory does not grow."""
    return torch.cuda.Stream(device), torch.cuda.MemPool()


class _GraphedStep:
    """Runs `warm_up_count` calls eagerly and replays the rest. A step that synchronizes is never captured."""

    def __init__(
        self,
        step: Callable[..., object],
        device: torch.device,
        warm_up_count: int,
        on_synchronization: Callable[[str], None] = lambda location: None,
    ) -> None:
        self.step, self.device = step, device
        self.warm_up_count, self.on_synchronization = warm_up_count, on_synchronization
        self.signature: list[Any] = []
        self.static_inputs: list[Any] = []
        self.graph: torch.cuda.CUDAGraph | None = None
        self.call_count, self.is_capturable = 0, True

    def __call__(self, *arguments: Any) -> None:
        signature = [value.shape if isinstance(value, Tensor) else value for value in arguments]
        if signature != self.signature:
            self.signature, self.call_count, self.graph = signature, 0, None
        self.call_count += 1
        with torch.cuda.device(self.device):
            if self.call_count <= self.warm_up_count or not self.is_capturable:
                self._warm_up(arguments)
                return
            if self.graph is None:
                self.graph = self._capture(arguments)
            for static_input, value in zip(self.static_inputs, arguments, strict=True):
                if isinstance(static_input, Tensor):
                    static_input.copy_(value)
            self.graph.replay()

    def _warm_up(self, arguments: tuple[Any, ...]) -> None:
        """Run the step eagerly on the capture stream. The last warm-up call checks that it can be captured."""
        stream, _ = _get_capture_resources(self.device)
        stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(stream):
                if self.call_count != self.warm_up_count:
                    self.step(*arguments)
                    return
                location = _find_synchronization(lambda: self.step(*arguments))
                if location is not None:
                    self.on_synchronization(location)
                    self.is_capturable = False
        finally:
            torch.cuda.current_stream().wait_stream(stream)

    def _capture(self, arguments: tuple[Any, ...]) -> torch.cuda.CUDAGraph:
        # Not `torch.cuda.graph`, which first empties the allocator's cache: that takes longer than a whole attack.
        self.static_inputs = [value.clone() if isinstance(value, Tensor) else value for value in arguments]
        graph, (stream, pool) = torch.cuda.CUDAGraph(), _get_capture_resources(self.device)
        with torch.cuda.stream(stream):
            graph.capture_begin(pool.id)  # type: ignore[arg-type, unused-ignore]
            try:
                self.step(*self.static_inputs)
            finally:
                graph.capture_end()
        return graph


def _find_synchronization(function: Callable[[], object]) -> str | None:
    """Call `function`, and return the location of its first synchronization with the GPU, if it has one."""
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            function()
        finally:
            torch.cuda.set_sync_debug_mode(previous_mode)
    for warning in caught_warnings:
        if "called a synchronizing" in str(warning.message):
            return f"{warning.filename}:{warning.lineno}"
    return None
