"""Finds the model output of each class of a dataset."""

import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from bench.core.dataset import Dataset
from bench.data.class_map import INDEX_PATTERN, ClassMap, normalize_name
from bench.utils.errors import UsageError, check_usage

logger = logging.getLogger(__name__)

IMAGENET_CLASS_COUNT = 1000
WORDNET_ID_PATTERN = re.compile(r"n\d{8}")
CLASS_MAP_HINT = "Pass --class-map FILE.csv, with a row `class,output index` for each class (class_map= in Python)"

type OutputNames = Sequence[Sequence[str]]
"""All known names of each output of a model."""


def has_index_labels(dataset: Dataset) -> bool:
    """Return whether the classes of `dataset` have no names other than their indices."""
    return all(name == str(index) for index, name in enumerate(dataset.classes))


def list_imagenet_names() -> OutputNames:
    """Return the WordNet id and the synonyms of each ImageNet-1k class, in the standard order."""
    from timm.data.imagenet_info import ImageNetInfo  # Importing it takes seconds.

    info: Any = ImageNetInfo()
    return [(name, *info.label_name_to_description(name).split(", ")) for name in info.label_names()]


def _find_outputs(names: Sequence[str], output_names: OutputNames) -> list[list[int]]:
    """Return the outputs that each of `names` may denote. An output's label takes precedence over a synonym."""
    by_label, by_synonym = defaultdict(list), defaultdict(list)
    for index, synonyms in enumerate(output_names):
        by_label[normalize_name(get_display_name(synonyms))].append(index)
        for synonym in set(map(normalize_name, synonyms)):
            by_synonym[synonym].append(index)
    return [by_label[key] or by_synonym[key] for key in map(normalize_name, names)]


def get_display_name(synonyms: Sequence[str]) -> str:
    """Return the first of `synonyms` that is not a WordNet id, up to any comma, or else the empty string."""
    return next((name.partition(",")[0] for name in synonyms if not WORDNET_ID_PATTERN.fullmatch(name)), "")


def _select_output(name: str, outputs: Sequence[int]) -> int:
    check_usage(len(outputs) > 0, f"the model has no class named {name!r}. {CLASS_MAP_HINT}")
    check_usage(len(outputs) == 1, f"the class {name!r} names the model's outputs {outputs}. {CLASS_MAP_HINT}")
    return outputs[0]


def _resolve_class_map(class_map: ClassMap, output_count: int, output_names: OutputNames) -> list[int]:
    check_usage(
        class_map.output_count in (None, output_count),
        f"{class_map.name} lists {class_map.output_count} classes, but the model has {output_count} outputs",
    )
    indices = []
    for output, candidates in zip(class_map.outputs, _find_outputs(class_map.outputs, output_names), strict=True):
        if match := INDEX_PATTERN.fullmatch(output):
            candidates = [int(match[1])]
        check_usage(
            len(candidates) == 1 and candidates[0] < output_count,
            f"an output in {class_map.name} must be an index from 0 to {output_count - 1}, or the name of one of the "
            f"model's classes, got {output!r}",
        )
        indices.append(candidates[0])
    return indices


def match_classes(
    dataset: Dataset, output_count: int, output_names: OutputNames, class_map: ClassMap | None
) -> Sequence[int] | None:
    """Return the output index of each class of `dataset`, or None if its labels already are output indices.

    Args:
        dataset: The dataset, with its own classes.
        output_count: The number of the model's outputs.
        output_names: Their names. Empty if they are unknown.
        class_map: The user's mapping, if any.

    Raises:
        UsageError: If a class has no output or several, or if two classes have the same output.
    """
    outputs = None
    if class_map:
        try:
            outputs = _resolve_class_map(class_map, output_count, output_names)
        except UsageError as error:
            if not class_map.is_shared or output_count != len(dataset.classes):
                raise
            logger.warning("The class map does not apply to a model with %s outputs: %s.", output_count, error)
    outputs = outputs or _match_without_class_map(dataset, output_count, output_names)
    classes_by_output: dict[int, str] = {}
    for name, output in zip(dataset.classes, outputs or (), strict=False):
        other = classes_by_output.setdefault(output, name)
        check_usage(other == name, f"the classes {other!r} and {name!r} both map to the output {output}")
    return None if outputs == list(range(output_count)) else outputs


def _match_without_class_map(dataset: Dataset, output_count: int, output_names: OutputNames) -> list[int] | None:
    classes = dataset.classes
    candidates = _find_outputs(classes, output_names)
    preview = ", ".join([*classes[:4], "..."][: len(classes)])
    has_same_count = len(classes) == output_count
    if has_same_count and all(index in outputs for index, outputs in enumerate(candidates)):
        return None
    if all(len(outputs) == 1 for outputs in candidates):
        logger.info("Matched the %s classes of %s to the model's outputs by name.", len(classes), dataset.name)
        return [outputs[0] for outputs in candidates]
    is_numeric = all(re.fullmatch(r"\d{1,9}", name) for name in classes)
    if has_same_count and not any(outputs and index not in outputs for index, outputs in enumerate(candidates)):
        if dataset.is_custom and not has_index_labels(dataset):
            is_misordered = is_numeric and list(classes) != sorted(classes, key=int)
            message = "The model's outputs are taken to be the classes in order (%s). --class-map sets another order."
            logger.log(logging.WARNING if is_misordered else logging.INFO, message, preview)
        return None
    if is_numeric and not any(candidates) and max(map(int, classes)) < output_count:
        logger.info("The labels of %s are taken as indices of the model's %s outputs.", dataset.name, output_count)
        return None if has_index_labels(dataset) else list(map(int, classes))
    if output_names and not is_numeric:
        return [_select_output(name, outputs) for name, outputs in zip(classes, candidates, strict=True)]
    raise UsageError(
        f"the dataset {dataset.name} has {len(classes):,} classes ({preview}), "
        f"but the model has {output_count:,} outputs, and their names do not match. {CLASS_MAP_HINT}"
    )
