"""Converts the value of `--dataset`, or of `dataset=`, to a `Dataset`."""

from collections.abc import Mapping, Sized
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from bench.core.dataset import Dataset, SplitName
from bench.data import array_sources, image_directory, npz, sources, torch_sources
from bench.data.sources import ImageSource, SourceLoader
from bench.plugins import file_loader, registry, specs
from bench.utils.errors import UsageError, build_unknown_name_error, check_range, check_usage, wrap_user_errors
from bench.utils.seeding import use_seed

MAX_IMAGE_SIZE = 4096
ACCEPTED_FORMS = "a name, a directory with a subdirectory for each class, FILE.npz or FILE.py:FUNCTION"


def load_dataset(dataset_input: object, image_size: int | None = None) -> Dataset:
    """Return the dataset that `dataset_input` names or holds. A user's images are read on demand.

    Args:
        dataset_input: A registered name, a directory, an `.npz` file, `FILE.py:FUNCTION`, a pair of images and labels,
            a dict of them, a torch `Dataset` or a `bench.Dataset`.
        image_size: The side of the square to which each image is resized and cropped, if any.

    Raises:
        UsageError: If an argument or the data is invalid.
    """
    check_range("image-size", image_size, at_least=1, at_most=MAX_IMAGE_SIZE)
    if not isinstance(dataset_input, str):
        return _load_object(dataset_input, None, image_size)
    text = dataset_input.strip()
    registered_names = registry.list_entry_points("datasets")
    if text in registered_names or f"{text.partition('/')[0]}/*" in registered_names:
        dataset: Dataset = registry.load_plugin("datasets", text)
        if image_size is None or dataset.shape[1:] == (image_size, image_size):
            return dataset
        return _wrap_dataset(dataset, f"{dataset.name}-{image_size}px", image_size)
    path = Path(text).expanduser()
    if ".py:" in text and not path.exists():
        return _load_from_function(specs.parse_spec(text), image_size)
    if text and (path.exists() or path.suffix or path.name != text):
        return _load_object(path, None, image_size)
    raise UsageError(f"{build_unknown_name_error('dataset', text, registered_names)} A dataset is {ACCEPTED_FORMS}.")


def _load_from_function(spec: specs.Spec, image_size: int | None) -> Dataset:
    assert spec.file is not None
    name, function = f"{Path(spec.file).name}:{spec.name}", file_loader.load_from_file(spec.file, spec.name)
    check_usage(callable(function), f"{name} must be a function that returns a dataset, got {type(function).__name__}")
    arguments = specs.convert_arguments(function, spec)
    with use_seed(torch.device("cpu"), "dataset"):  # For a function that draws a random split.
        value = wrap_user_errors(lambda: function(**arguments), f"the dataset {name} could not be built")
    return _load_object(
        Path(value) if isinstance(value, str) else value, specs.format_spec(name, arguments), image_size
    )


def _load_object(value: object, name: str | None, image_size: int | None) -> Dataset:
    """Load a path or data in memory. `name` defaults to the name of the path or of the type."""
    if isinstance(value, Dataset):
        is_plugin = value.name in registry.list_entry_points("datasets")
        if is_plugin and value is registry.load_plugin("datasets", value.name):
            return load_dataset(value.name, image_size)
        return _wrap_dataset(value, _avoid_plugin_names(value.name), image_size)
    if isinstance(value, Path):
        value = value.expanduser()
        check_usage(value.exists(), f"there is no file or directory {value}")
        name = name or value.resolve().name
    name = _avoid_plugin_names(name or ("tensors" if isinstance(value, tuple | list | dict) else type(value).__name__))
    test, load_train = wrap_user_errors(lambda: _open_splits(value, image_size), f"cannot load the dataset {name}")
    return sources.build_dataset(name, test, load_train, image_size)


def _avoid_plugin_names(name: str) -> str:
    """Rename a user's dataset if a registered one has its `name`, so that it gets none of that one's plugins."""
    return f"{name}-custom" if name in registry.list_entry_points("datasets") else name


def _open_splits(value: Any, image_size: int | None) -> tuple[ImageSource, SourceLoader | None]:
    """Return the test images of `value`, and a function that opens its training images if it has any."""
    if isinstance(value, Path):
        if value.is_dir():
            return image_directory.open_image_directory(value.absolute(), check_sizes=image_size is None)
        check_usage(value.suffix.lower() == ".npz", f"a dataset must be {ACCEPTED_FORMS}, got the file {value}")
        return array_sources.open_named_arrays(npz.list_array_names(value), partial(npz.StoredArray, value))
    if isinstance(value, Mapping) and "test" in value:
        load_train = (lambda: _open_splits(value["train"], image_size)[0]) if "train" in value else None
        return _open_splits(value["test"], image_size)[0], load_train
    if isinstance(value, Mapping):
        return array_sources.open_named_arrays(value, value.__getitem__)
    if isinstance(value, tuple | list) and len(value) == 2 and hasattr(value[0], "shape"):
        return array_sources.open_arrays(value[0], value[1]), None
    check_usage(not isinstance(value, DataLoader), "pass the DataLoader's dataset, not the DataLoader")
    check_usage(
        isinstance(value, Sized) and not isinstance(value, IterableDataset | Tensor | np.ndarray | str),
        "it must be a pair of images and labels, a torch Dataset with a length or a bench.Dataset, "
        f"got {type(value).__name__}",
    )
    return torch_sources.open_item_sequence(value), None


def _wrap_dataset(dataset: Dataset, name: str, image_size: int | None) -> Dataset:
    """Validate and resize the images of `dataset`, and keep its defaults."""

    def open_split(split: SplitName) -> ImageSource:
        return array_sources.open_arrays(*dataset.load(split), tuple(dataset.classes))

    test = wrap_user_errors(lambda: open_split("test"), f"cannot load the dataset {name}")
    wrapped = sources.build_dataset(name, test, lambda: open_split("train"), image_size)
    return replace(wrapped, eps={**wrapped.eps, **dataset.eps}, pgd_steps=dataset.pgd_steps, pgd_step=dataset.pgd_step)
