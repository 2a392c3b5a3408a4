"""Finds the logits among a model's outputs, and joins the outputs of several calls."""

from collections.abc import Callable, Mapping
from dataclasses import is_dataclass
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor

from bench.utils.errors import check_usage

Outputs = dict[str, Tensor]
"""The tensors that a model returned, by their dotted path. A bare tensor has the empty path."""


def flatten_outputs(output: object, path: str = "") -> Outputs:
    """Return the tensors and NumPy arrays in `output`, which may nest tuples, lists, mappings and objects."""
    if isinstance(output, Tensor):
        return {path: output}
    if isinstance(output, np.ndarray) and output.dtype.kind in "fiu":
        return {path: torch.tensor(output)}
    children: Mapping[object, object]
    if getattr(output, "logits", None) is not None:
        children = {"logits": output.logits}  # type: ignore[attr-defined]
    elif isinstance(output, Mapping):
        children = output
    elif isinstance(output, tuple | list):
        children = dict(zip(getattr(output, "_fields", range(len(output))), output, strict=True))
    elif is_dataclass(output) or isinstance(output, SimpleNamespace):
        children = getattr(output, "__dict__", {})
    else:
        return {}
    outputs: Outputs = {}
    for key, child in children.items():
        outputs |= flatten_outputs(child, f"{path}.{key}" if path else str(key))
    return outputs


def select_logits_path(name: str, outputs: Outputs, image_count: int, class_count: int) -> str | None:
    """Return the path of the logits in `outputs`, or None if no output has a floating-point row for each image.

    An output that is named `logits` takes precedence, then one with `class_count` columns, then the first.

    Raises:
        UsageError: If several outputs of the target `name` have `class_count` columns and predict different classes.
    """
    matrices = {
        path: tensor.reshape(image_count, -1)
        for path, tensor in outputs.items()
        if tensor.is_floating_point() and tensor.shape[:1] == (image_count,)
    }
    if "logits" in matrices:
        return "logits"
    paths = [path for path, matrix in matrices.items() if matrix.shape[1] == class_count]
    check_usage(
        all(torch.equal(matrices[path].argmax(1), matrices[paths[0]].argmax(1)) for path in paths),
        f"the target {name} returns {len(paths)} different sets of {class_count} class scores, at {', '.join(paths)}; "
        "return only one, or a dict with the key 'logits'",
    )
    if class_count == 2:
        paths += [path for path, matrix in matrices.items() if matrix.shape[1] == 1]
    return next(iter([*paths, *matrices]), None)


def expand_single_logit(logits: Tensor) -> Tensor:
    """Convert a column of logits for class 1 to two columns with the same probabilities.

    With a constant column for class 0, the cross-entropy's gradient would round to zero on confident images.
    """
    return torch.cat([-logits, logits], 1) / 2


def call_in_batches(
    model: Callable[[Tensor], object], images: Tensor, min_batch_size: int, max_batch_size: int | None
) -> Tensor | Outputs:
    """Call a model that accepts only some batch sizes on any number of images.

    Args:
        model: The model.
        images: The images.
        min_batch_size: A smaller batch is padded to this size.
        max_batch_size: A larger batch is split. None is unlimited.

    Returns:
        The model's tensor, or those of its tensors that have a row for each image.
    """
    results = []
    for chunk in images.split(max_batch_size or max(1, len(images))):
        batch = chunk
        if len(chunk) < min_batch_size:
            filler = chunk[:1] if len(chunk) else chunk.new_zeros(1, *chunk.shape[1:])
            batch = torch.cat([chunk, filler.expand(min_batch_size - len(chunk), *chunk.shape[1:])])
        outputs = {}
        for path, tensor in flatten_outputs(model(batch)).items():
            if tensor.shape[:1] == (len(batch),):
                outputs[path] = tensor[: len(chunk)]
            elif len(batch) == 1:  # A bare `squeeze()` removed the batch dimension.
                outputs[path] = tensor[None][: len(chunk)]
        results.append(outputs)
    joined = results[0]
    if len(results) > 1:
        joined = {path: torch.cat([result[path] for result in results]) for path in joined}
    return joined.get("", joined)
