"""Builds the search model: the copy of a target that attacks call, optimized for speed and for usable gradients."""

import logging
import os
from contextlib import suppress
from copy import deepcopy
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from bench.core.attack import Access
from bench.core.target import Target
from bench.kit.batching import Model, attach_zero_gradient
from bench.kit.layers import expose_layers
from bench.models import rewrites, validation
from bench.models.repairs import apply_repairs
from bench.utils.devices import is_gpu_tuned, use_full_precision, use_mixed_precision

logger = logging.getLogger(__name__)


BFLOAT16_TOLERANCE = 0.05
"""The largest bfloat16 error, relative to the norm of the centered logits. Above it, attacks use float32 only."""
GRADIENT_TOLERANCE = 0.03
"""The relative change allowed in a gradient, since rounding can switch the active branch of a ReLU or a maximum."""


_search_models: WeakKeyDictionary[Target, Model] = WeakKeyDictionary()


def get_search_model(target: Target, access: Access = "white-box") -> Model:
    """Return the optimized copy of `target.model` that attacks search on. It is built once for each `target`.

    It has `target.repairs` only if `access` is "white-box", because a repair reads the model's intermediate values.
    """
    if target not in _search_models:
        with torch.no_grad(), use_full_precision(target.sample_inputs.device):
            _search_models[target] = accelerate_model(
                target.name, target.model, target.sample_inputs, target.model(target.sample_inputs.clone())
            )
    model = _search_models[target]
    if access != "white-box":
        return model
    return expose_layers(model if target.repairs is None else apply_repairs(model, target.repairs), target.model)


def accelerate_model(name: str, model: nn.Module, sample_inputs: Tensor, logits: Tensor) -> Model:
    """Build the search model for `model`, which is not modified.

    Args:
        name: The target's name, for warnings.
        model: The target, in eval mode.
        sample_inputs: The images on which each optimization is validated.
        logits: The output of `model` on `sample_inputs`.

    Returns:
        A function from images to logits. Its gradient is zero if `model` is not differentiable.
    """
    search_model = _build_optimized_copy(model, sample_inputs, logits)
    if is_gpu_tuned(sample_inputs.device):
        search_model = _wrap_with_padding(search_model)
    if not _supports_bfloat16(search_model, sample_inputs, logits):
        search_model = use_full_precision(sample_inputs.device)(search_model)
    if (logits >= 0).all() and (logits.sum(1) - 1).abs().max() < 1e-4:
        logger.warning("The target %s returns probabilities, so attacks receive their logarithms.", name)
        search_model = _wrap_with_log(search_model)
    if _compute_input_gradient(search_model, sample_inputs) is None:
        search_model = _wrap_with_zero_gradient(search_model, sample_inputs)
    return search_model


@torch.enable_grad()
def _compute_input_gradient(model: Model, sample_inputs: Tensor) -> Tensor | None:
    """Return the gradient of the first logit, or None if `model` is not differentiable."""
    sample_inputs = sample_inputs.clone().requires_grad_()
    try:
        return torch.autograd.grad(model(sample_inputs)[:, 0].sum(), sample_inputs)[0]
    except RuntimeError:  # The model detaches its input, or passes it through NumPy.
        return None


def _wrap_with_zero_gradient(model: Model, sample_inputs: Tensor) -> Model:
    """Give `model` a zero gradient. Its input is detached only if necessary, so that a repair can restore the graph."""
    with suppress(RuntimeError), torch.enable_grad():
        logits = model(sample_inputs.clone().requires_grad_())
        if not logits.requires_grad:
            return lambda images: attach_zero_gradient(model(images), images)
    return lambda images: attach_zero_gradient(model(images.detach()), images)


def _wrap_with_log(model: Model) -> Model:
    return lambda images: model(images).float().clamp(min=torch.finfo(torch.float32).tiny).log()


def _wrap_with_padding(model: Model) -> Model:
    """Pad batches to one of four sizes per power of two, because cuDNN builds a new plan for each batch size."""

    def call_padded(images: Tensor) -> Tensor:
        size_multiple = 2 ** max(5, len(images).bit_length() - 3)
        padding = -len(images) % size_multiple
        if padding == 0:
            return model(images)
        return model(pad(images, (0, 0, 0, 0, 0, 0, 0, padding)))[: len(images)]

    return call_padded


def _supports_bfloat16(model: Model, sample_inputs: Tensor, logits: Tensor) -> bool:
    try:
        with use_mixed_precision(sample_inputs.device):
            error = (model(sample_inputs) - logits).norm()
            return bool(error <= BFLOAT16_TOLERANCE * (logits - logits.mean(1, keepdim=True)).norm())
    except RuntimeError:  # The model casts dtypes explicitly.
        return False


def _build_optimized_copy(model: nn.Module, sample_inputs: Tensor, logits: Tensor) -> Model:
    """Copy `model`, and apply channels-last layout and each rewrite if it preserves the logits and their gradient."""
    layout, optimized = torch.contiguous_format, deepcopy(model)
    expected_gradient = _compute_input_gradient(_wrap_with_layout(optimized, layout), sample_inputs)

    def is_equivalent(candidate: Model) -> bool:
        gradient = _compute_input_gradient(candidate, sample_inputs)
        if not validation.are_logits_close(candidate(sample_inputs), logits):
            return False
        if gradient is None or expected_gradient is None:
            return gradient is None and expected_gradient is None
        return bool((gradient - expected_gradient).norm() <= GRADIENT_TOLERANCE * expected_gradient.norm())

    with suppress(RuntimeError):  # `Tensor.view` rejects this layout.
        candidate = deepcopy(optimized)
        candidate = candidate.to(memory_format=torch.channels_last)  # type: ignore[call-overload, unused-ignore]
        if is_equivalent(_wrap_with_layout(candidate, torch.channels_last)):
            layout, optimized = torch.channels_last, candidate
    for rewrite in (rewrites.fold_batch_norm, rewrites.vectorize_image_gradient, rewrites.use_winograd_convs):
        with suppress(Exception):  # The model may access an attribute of a layer that was replaced.
            candidate = deepcopy(optimized)
            rewrite(candidate, sample_inputs)
            if is_equivalent(_wrap_with_layout(candidate, layout)):
                optimized = candidate
    if os.environ.get("BENCH_COMPILE") == "1":
        return _wrap_with_layout(torch.compile(optimized, dynamic=True), layout)
    return _wrap_with_layout(optimized, layout)


def _wrap_with_layout(model: Model, layout: torch.memory_format) -> Model:
    # `clone`, because `contiguous` cannot distinguish the two layouts of a one-channel image.
    return lambda images: model(images.clone(memory_format=layout))
