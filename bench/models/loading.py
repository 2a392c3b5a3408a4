"""Loads the classifier under attack, validates it and computes its digest."""

import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor, nn

from bench.core.attack import Batch
from bench.core.dataset import Dataset
from bench.core.target import Masking, Target
from bench.models import normalization, randomness, repair_selection, validation
from bench.models.acceleration import get_search_model
from bench.models.adaptation import AdaptedModel, adapt_model, copy_model
from bench.models.building import ModelSource, TargetInput, build_model
from bench.models.onnx_files import OnnxModel
from bench.models.pretrained import PretrainedModel
from bench.models.sample_sizes import get_sample_sizes
from bench.utils import hashing
from bench.utils.devices import use_full_precision
from bench.utils.errors import check_usage
from bench.utils.seeding import use_seed

logger = logging.getLogger(__name__)


ACCURACY_PASS_COUNT = 32
"""The passes that the accuracy check averages on a randomized model, so that noise does not reject it."""
MAX_HASHED_CLASS_COUNT = 100
HASHED_COLUMN_COUNT = 10
"""The logits that a digest includes beyond that many classes. Of thousands, one would round differently elsewhere."""


def build_unchecked_target(name: str, model: nn.Module, dataset: Dataset, device: torch.device) -> Target:
    """Build a `Target`, without validation, from a model that an attack has trained. `model` is modified in place."""
    model = model.eval().requires_grad_(False).to(device)
    return Target(name, hashing.hash_module(model), model, _build_sample_inputs(dataset, device))


def _build_sample_inputs(dataset: Dataset, device: torch.device) -> Tensor:
    return torch.rand(4, *dataset.shape, generator=torch.Generator().manual_seed(0)).to(device)


def load_target(
    target_input: TargetInput,
    dataset: Dataset,
    device: torch.device,
    eot: int | None = None,
    *,
    adapt_dataset: Callable[[nn.Module, Callable[[Tensor], nn.Module]], Dataset] | None = None,
    validate: bool = True,
) -> Target:
    """Load and validate a target.

    Args:
        target_input: A spec, the path of a model file, or a module or other callable, which is not modified.
        dataset: The dataset that the model classifies.
        device: The device to load the model onto.
        eot: The number of passes that attacks average. None rejects a randomized model.
        adapt_dataset: Takes the model as it was built, and a function from sample images to a copy of it that returns
            logits. Its result replaces `dataset`.
        validate: Whether to check the accuracy, the normalization and the gradient.

    Raises:
        UsageError: If the model cannot be built, or fails validation.
    """
    name, original, source = build_model(target_input, dataset.name, device)
    is_built_in = getattr(source, "__module__", "").startswith("bench.targets.") and not name.startswith("robustbench")
    if adapt_dataset:
        class_count = len(dataset.classes)
        dataset = adapt_dataset(original, lambda images: adapt_model(name, original, images, class_count))
    sample_inputs = _build_sample_inputs(dataset, device)
    with use_full_precision(device), use_seed(device, "adaptation"):
        if is_built_in:
            model = copy_model(name, original, device)
        else:
            test_images = dataset.load("test").take(slice(get_sample_sizes(dataset.shape).probe))[0].to(device)
            model = adapt_model(name, original, torch.cat([sample_inputs, test_images]), len(dataset.classes))
    with torch.no_grad(), use_full_precision(device):
        is_randomized = not is_built_in and _is_randomized(model, sample_inputs, test_images)
        # A user's model may depend on more than its weights and code, such as a temperature in an attribute.
        outputs: object
        if is_randomized:
            check_usage(
                eot is not None,
                f"the target {name} returns random outputs in eval mode. If that is intended, pass --eot N to average "
                "N passes (eot=N in Python and suites). If not, is a dropout layer fixed in train mode?",
            )
            outputs = [
                _check_randomized_outputs(name, model, sample_inputs, dataset),
                _list_scalar_attributes(original),
            ]
        else:
            outputs = _round_logits(validation.check_outputs(name, model, sample_inputs, dataset))
        is_determined_by_files = is_built_in or isinstance(original, PretrainedModel | OnnxModel)
        digest, verbatim_digest = _hash_model(model, source, None if is_determined_by_files else outputs)
        target = Target(name, digest, model, sample_inputs, verbatim_digest=verbatim_digest)
        if validate and not is_built_in:
            with use_seed(device, "search model"):
                target.masking = _validate_model(target, dataset, device, eot if is_randomized else None)
        elif validate and dataset.is_custom:  # The classes of a user's dataset may be in another order.
            images, labels = _load_accuracy_images(dataset, device)
            validation.check_accuracy(name, model, images, labels, len(dataset.classes), is_normalized=True)
    return target


def _load_accuracy_images(dataset: Dataset, device: torch.device) -> tuple[Tensor, Tensor]:
    return dataset.load("test").first(get_sample_sizes(dataset.shape).accuracy).to(device).take(slice(None))


def _is_randomized(model: nn.Module, sample_inputs: Tensor, test_images: Tensor) -> bool:
    repeated_inputs = sample_inputs[: get_sample_sizes(sample_inputs.shape[1:]).repeated]
    with suppress(Exception):  # `validation.check_outputs` explains a failing call or a malformed output.
        return randomness.detect_randomness(model, repeated_inputs, test_images)
    return False


def _check_randomized_outputs(name: str, model: nn.Module, sample_inputs: Tensor, dataset: Dataset) -> object:
    """Validate the outputs of a randomized model. Return their rounded mean, or None if no seed reproduces it."""
    mean_logits = randomness.sample_seeded_outputs(model, sample_inputs)
    if mean_logits is None:
        # No two calls are comparable, so only the format of one output is checked.
        logits = model(sample_inputs.clone())
        validation.check_outputs(name, randomness.SeededModel(lambda images: logits), sample_inputs, dataset)
        return None
    validation.check_outputs(name, randomness.SeededModel(model), sample_inputs, dataset)
    return _round_logits(mean_logits)


def _round_logits(logits: Tensor) -> object:
    if logits.shape[1] > MAX_HASHED_CLASS_COUNT:
        logits = logits[:, :HASHED_COLUMN_COUNT]
    return (logits * 100).round().long().tolist()


def _list_scalar_attributes(model: nn.Module) -> list[tuple[str, str, object]]:
    """Return the layer, name and value of each scalar attribute, such as a noise level."""
    return [
        (layer_name, name, value)
        for layer_name, layer in model.named_modules()
        for name, value in vars(layer).items()
        if isinstance(value, int | float | str) and name != "training"
    ]


def _hash_model(model: nn.Module, source: ModelSource, outputs: object) -> tuple[str, str]:
    """Return the `digest` and the `verbatim_digest` of a target. Both include `outputs`, a sample of its behavior."""
    if isinstance(source, Path):
        digest = hashing.hash_assets([source])
        return digest, digest
    network = model.network if isinstance(model, AdaptedModel) else model
    layer_types, pinned_digests = hashing.list_code_dependencies(network)
    definitions = [*([] if source is None else [source]), *layer_types]
    weights_digest = hashing.hash_weights(network)
    digest, verbatim_digest = (
        hashing.hash_values(
            weights_digest, hashing.hash_code(definitions, ("bench",), verbatim=verbatim), outputs, *pinned_digests
        )
        for verbatim in (False, True)
    )
    return digest, verbatim_digest


def _validate_model(target: Target, dataset: Dataset, device: torch.device, eot: int | None) -> Masking | None:
    """Check the accuracy and normalization of `target`, set its `repairs`, and return any masking that remains.

    `eot` is set if the target is randomized.
    """
    name, model = target.name, target.model
    if eot is not None:
        model = randomness.SeededModel(randomness.average_passes(model, ACCURACY_PASS_COUNT))
    images, labels = _load_accuracy_images(dataset, device)
    is_normalized = any(getattr(layer, "has_known_normalization", False) for layer in target.model.modules())
    is_correct = validation.check_accuracy(name, model, images, labels, len(dataset.classes), is_normalized)
    if not is_correct.any():  # The test set is too small to reject the model, or to test its gradient.
        return None
    batch = Batch(images, labels, eps=dataset.eps["linf"])[is_correct]
    if eot is None:
        target.repairs = repair_selection.select_repairs(get_search_model(target), batch)
        search_model = get_search_model(target)
        # Not for a randomized target, where larger pixel values lower the loss by drowning its input noise.
        if not is_normalized:
            normalization.check_normalization(name, search_model, dataset.load("test"), device)
    else:
        target.repairs = repair_selection.select_repairs(randomness.SeededModel(get_search_model(target)), batch)
        search_model = randomness.SeededModel(randomness.average_passes(get_search_model(target), eot))
    masking = validation.detect_masking(search_model, batch)
    if masking:
        logger.warning(
            "Warning: %s. Gradient attacks on %s will be marked; use %s.", masking.cause, name, masking.alternative
        )
    return masking
