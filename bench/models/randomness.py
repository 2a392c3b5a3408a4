"""Detects a randomized model, and wraps it for expectation over transformation (EOT, Athalye et al., 2018)."""

import pickle
import random
from typing import override

import numpy as np
import torch
from torch import Tensor, nn

from bench.kit.batching import Model
from bench.utils.seeding import use_seed

CALL_COUNT = 48
"""The repeated calls to every model. They miss a transform on one call in four with a probability of 1e-6."""
CONSUMER_CALL_COUNT = 1000
"""The repeated calls to a model that consumes global random state."""
BOUNDARY_CALL_COUNT = 3
"""The repeated calls on images near the decision boundary."""
ROUNDING_TOLERANCE = 1e-4
"""The difference, relative to the largest output, that a nondeterministic kernel may cause."""


def detect_randomness(model: Model, sample_inputs: Tensor, test_images: Tensor) -> bool:
    """Return whether repeated calls to `model` give different outputs.

    Consuming random state only increases the number of calls, because a deterministic model may discard its draws.

    Args:
        model: The model, in eval mode.
        sample_inputs: A few images for the repeated calls.
        test_images: Real images. Blends of them are near the decision boundary, where even a hard vote varies.
    """
    with use_seed(sample_inputs.device, "randomness"):
        initial_state = _serialize_random_state(sample_inputs.device)
        if _do_outputs_vary(model, sample_inputs, CALL_COUNT):
            return True
        if _do_outputs_vary(model, (test_images + test_images.roll(1, 0)) / 2, BOUNDARY_CALL_COUNT):
            return True
        if _serialize_random_state(sample_inputs.device) == initial_state:
            return False
        return _do_outputs_vary(model, sample_inputs[:2], CONSUMER_CALL_COUNT)


def _serialize_random_state(device: torch.device) -> bytes:
    """Return the state of the global generators of `random`, NumPy and torch."""
    torch_states = [torch.get_rng_state()]
    if device.type != "cpu":
        torch_states.append(torch.get_device_module(device).get_rng_state(device))
    return pickle.dumps((random.getstate(), np.random.get_state(), [state.tolist() for state in torch_states]))


def _do_outputs_vary(model: Model, images: Tensor, call_count: int) -> bool:
    expected = model(images.clone()).clone()
    return any(_do_outputs_differ(model(images.clone()), expected) for _ in range(call_count - 1))


def _do_outputs_differ(actual: Tensor, expected: Tensor) -> bool:
    return bool((actual - expected).abs().max() > ROUNDING_TOLERANCE * expected.abs().max())


def sample_seeded_outputs(model: Model, images: Tensor) -> Tensor | None:
    """Return the mean output of `model` under a fixed seed, or None if a private generator makes it irreproducible."""
    seeded_model = SeededModel(average_passes(model, CALL_COUNT))
    first, *others = (seeded_model(images) for _ in range(4))
    return None if any(_do_outputs_differ(other, first) for other in others) else first


class SeededModel(nn.Module):
    """Seeds the global generators before each call, so that checks that compare two calls see the same draws.

    Attributes:
        model: The randomized model.
    """

    def __init__(self, model: Model) -> None:
        """Wrap `model`."""
        super().__init__()
        self.model = model

    @override
    def forward(self, images: Tensor) -> Tensor:
        with use_seed(images.device, "validation"):
            return self.model(images)


def average_passes(model: Model, pass_count: int | None) -> Model:
    """Return a function whose logits and gradient are the mean of `pass_count` calls, or `model` if that is None."""
    if pass_count is None:
        return model

    def call_averaged(images: Tensor) -> Tensor:
        if images.is_cuda:
            # `bench.kit` never captures a step that synchronizes. A graph would freeze the draws made on the CPU.
            images.new_zeros(()).item()
        # Separate calls instead of one repeated batch, because a model may draw once for its whole batch.
        return torch.stack([model(images.clone()).float() for _ in range(pass_count)]).mean(0)

    return call_averaged
