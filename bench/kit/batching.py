"""Forward and backward passes through a model, in chunks that suit the device."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from bench.core.attack import Batch
from bench.core.lazy_images import compute_chunk_size
from bench.kit.losses import compute_margin

Model = Callable[[Tensor], Tensor]

CPU_CHUNK_SIZE = 64
"""A CPU is fastest while the activations fit in its cache."""
GPU_CHUNK_SIZE = 10_000
"""A GPU is fastest with the largest chunk that fits in its memory."""
CPU_CHUNK_VALUE_COUNT = 8 * 3 * 224 * 224
"""The limit on the pixel values of a CPU chunk. A CPU that runs out of memory raises no error to recover from."""

_chunk_size_limit: ContextVar[int | None] = ContextVar("chunk_size_limit", default=None)

_max_chunk_sizes: WeakKeyDictionary[Model, int] = WeakKeyDictionary()
"""The reduced chunk size of each model that has run out of memory."""


@contextmanager
def limit_chunk_size(max_size: int | None) -> Iterator[None]:
    """Pass at most `max_size` images at a time to a model within the block. None sets no limit."""
    token = _chunk_size_limit.set(max_size)
    try:
        yield
    finally:
        _chunk_size_limit.reset(token)


def _select_chunk_size(model: Model, images: Tensor) -> int:
    """Return a size that splits `images` evenly, so that the last chunk is not small."""
    default_size = GPU_CHUNK_SIZE
    if images.device.type == "cpu":
        default_size = min(CPU_CHUNK_SIZE, compute_chunk_size(images.shape[1:], CPU_CHUNK_VALUE_COUNT))
    max_size = min(_max_chunk_sizes.get(model, default_size), _chunk_size_limit.get() or default_size)
    if len(images) == 0:
        return max_size
    chunk_count = math.ceil(len(images) / max_size)
    return math.ceil(len(images) / chunk_count)


def _map_chunks[Result](process_chunk: Callable[[slice], Result], model: Model, images: Tensor) -> list[Result]:
    """Call `process_chunk` on consecutive slices of `images`, at least once, halving them when memory runs out."""
    chunk_size = _select_chunk_size(model, images)
    results: list[Result] = []
    start = 0
    while start < len(images) or not results:
        try:
            results.append(process_chunk(slice(start, start + chunk_size)))
            start += chunk_size
        except torch.OutOfMemoryError:
            chunk_size = min(chunk_size, len(images) - start) // 2
            if chunk_size == 0:
                _max_chunk_sizes.pop(model, None)
                raise
            _max_chunk_sizes[model] = chunk_size
    return results


def _concatenate_chunks(chunks: Sequence[Tensor]) -> Tensor:
    """Concatenate `chunks`, without copying a single one."""
    return chunks[0] if len(chunks) == 1 else torch.cat(list(chunks))


@torch.no_grad()
def predict_in_chunks(model: Model, images: Tensor) -> Tensor:
    """Return `model(images)`, computed in chunks and without an autograd graph.

    Raises:
        torch.OutOfMemoryError: If a single image does not fit in memory.
    """
    return torch.cat(_map_chunks(lambda chunk: model(images[chunk]), model, images))


def evaluate_margin(model: Model, images: Tensor, batch: Batch) -> Tensor:
    """Return the margin of each of `images` for the goal of `batch`, from one forward pass with no gradient."""
    return compute_margin(predict_in_chunks(model, images), batch)


@torch.enable_grad()
def compute_loss_gradient(
    model: Model, images: Tensor, batch: Batch, loss: Callable[[Tensor, Batch], Tensor]
) -> tuple[Tensor, Tensor]:
    """Run one forward and one backward pass for each image, in chunks.

    Args:
        model: Maps images to logits.
        images: The points at which to differentiate, one for each label of `batch`.
        batch: The labels and targets that `loss` reads.
        loss: Maps logits and the matching slice of `batch` to one value for each image.

    Returns:
        The detached logits, and the gradient of `loss` with respect to `images`.

    Raises:
        torch.OutOfMemoryError: If a single image does not fit in memory.
    """

    def process_chunk(chunk: slice) -> tuple[Tensor, Tensor]:
        inputs = images[chunk].detach().requires_grad_()
        logits = model(inputs).to(inputs.dtype)
        (gradient,) = torch.autograd.grad(loss(logits, batch[chunk]).sum(), inputs)
        return logits.detach(), gradient

    logits, gradients = zip(*_map_chunks(process_chunk, model, images), strict=True)
    return _concatenate_chunks(logits), _concatenate_chunks(gradients)


def attach_zero_gradient(logits: Tensor, images: Tensor) -> Tensor:
    """Return `logits` connected to `images` in the autograd graph, with a gradient of zero."""
    return logits + 0 * images.flatten(1)[:, :1]
