"""Wraps a function from images to logits, or any other callable, as a module."""

import inspect
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from copy import copy
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any, override

import numpy as np
import torch
from torch import Tensor, nn

from bench.models.adaptation import copy_metadata
from bench.models.outputs import Outputs, flatten_outputs
from bench.utils import hashing


class CallableModel(hashing.PinnedModule):
    """Calls a function, which cannot be copied, with the networks that it refers to in eval mode.

    Its digest covers those networks, the arrays that the function refers to, and the code of both.

    Attributes:
        function: The callable.
        layers: The layers of those networks. They are not submodules, so that the harness does not modify them.
        input_device: The device of those networks and tensors, to which the images are moved.
    """

    def __init__(self, function: Callable[[Tensor], object]) -> None:
        references = list(_iterate_references(function, {}))
        networks = [value for value in references if isinstance(value, nn.Module)]
        arrays = [value for value in references if isinstance(value, Tensor) or _is_numeric_array(value)]
        layers = tuple(layer for network in networks for layer in network.modules())
        definitions = [value for value in references if inspect.isfunction(value)] + [type(item) for item in layers]
        weights = [hashing.hash_weights(network) for network in networks]
        arrays_digest = hashing.hash_values([item if isinstance(item, Tensor) else item.copy() for item in arrays])
        super().__init__(hashing.hash_values(weights, arrays_digest, hashing.hash_code(set(definitions), ("bench",))))
        self.function, self.layers = function, layers
        tensors = [parameter for network in networks for parameter in network.parameters()] + arrays
        self.input_device = next((item.device for item in tensors if isinstance(item, Tensor)), torch.device("cpu"))
        copy_metadata(function, self)

    def __deepcopy__(self, memo: dict[int, Any]) -> "CallableModel":
        return copy(self)

    @override
    def forward(self, images: Tensor) -> Tensor | Outputs:
        with ExitStack() as stack:
            for layer in self.layers:
                if layer.training:
                    layer.training = False
                    stack.callback(setattr, layer, "training", True)
            output = self.function(images.to(self.input_device))
        outputs = {path: tensor.to(images.device) for path, tensor in flatten_outputs(output).items()}
        return outputs.get("", outputs)


def _is_numeric_array(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and value.dtype.isnative


def _iterate_references(value: object, visited: dict[int, object]) -> Iterator[Any]:
    """Yield `value` and what it refers to through closures, globals, containers and attributes, in a fixed order."""
    if id(value) in visited or isinstance(value, ModuleType | type):
        return
    visited[id(value)] = value  # The reference keeps the id of a temporary unique.
    yield value
    for child in _list_children(value):
        yield from _iterate_references(child, visited)


def _list_children(value: object) -> list[object]:
    if isinstance(value, nn.Module | Tensor):
        return []
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if inspect.isfunction(value):
        children: list[object] = [value.__defaults__, value.__kwdefaults__]
        with suppress(ValueError):  # A closure cell is empty.
            variables = inspect.getclosurevars(value)
            children += [item for _, item in sorted(variables.nonlocals.items())]
            if not _is_library(value.__module__):
                children += [item for _, item in sorted(variables.globals.items())]
        return children
    if isinstance(value, Mapping):
        return list(value.values())
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, Namespace | SimpleNamespace) or not _is_library(type(value).__module__):
        return [*getattr(value, "__dict__", {}).values(), *filter(inspect.isfunction, vars(type(value)).values())]
    return []


def _is_library(module_name: str | None) -> bool:
    return str(module_name).partition(".")[0] in ("bench", "numpy", "torch", *sys.stdlib_module_names)
