"""Detects, without a GPU, the tensors that a plugin would leave on the CPU while its images are on a GPU."""

import sys
from collections.abc import Callable, Collection
from typing import Any, override

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

FACTORY_FUNCTIONS = {"arange", "empty", "eye", "full", "linspace", "ones", "rand", "randint", "randn"}
FACTORY_FUNCTIONS |= {"randperm", "tensor", "zeros"}
TRANSFER_FUNCTIONS = {"to", "type_as", "cuda"}
MIXED_DEVICE_FUNCTIONS = {"__getitem__", "copy_", "view_as", "expand_as", "reshape_as"}
"""The functions that accept operands on different devices."""


class DeviceMismatchDetector(TorchFunctionMode):
    """Tracks tensors that are created without `device=`, and detects operations that mix them with other tensors.

    Attributes:
        module_names: The modules whose factory calls are tracked.
        origins: For each tracked tensor, the factory call that it derives from.
        first_mismatch: The factory call behind the first mismatch, such as "torch.zeros in line 13", or None.
    """

    def __init__(self, module_names: Collection[str]) -> None:
        """Track the tensors that the modules in `module_names` create."""
        super().__init__()
        self.module_names = module_names
        self.origins = WeakTensorKeyDictionary()
        self.first_mismatch: str | None = None

    @override
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kwargs is None:
            kwargs = {}
        name, caller = getattr(func, "__name__", ""), sys._getframe(1)
        result = func(*args, **kwargs)
        is_tracked_caller = caller.f_globals.get("__name__") in self.module_names
        if name in FACTORY_FUNCTIONS and "device" not in kwargs and is_tracked_caller:
            self.origins[result] = f"torch.{name} in line {caller.f_lineno}"
            return result

        # The index of an assignment and zero-dimensional tensors may be on any device.
        arguments = [args[0], args[2]] if name == "__setitem__" else [*args, *kwargs.values()]
        operands = [item for value in arguments for item in (value if isinstance(value, list | tuple) else [value])]
        tensors = [operand for operand in operands if isinstance(operand, Tensor) and operand.ndim > 0]
        origins = [self.origins[tensor] for tensor in tensors if tensor in self.origins]
        if not origins:
            return result
        is_dtype_cast = len(operands) == 2 and isinstance(operands[1], torch.dtype)
        if name in TRANSFER_FUNCTIONS and not is_dtype_cast:
            return result.view_as(result)  # On the CPU a transfer returns its input, so return an untracked view.
        if len(origins) == len(tensors):
            if isinstance(result, Tensor):
                self.origins[result] = origins[0]
        elif name not in MIXED_DEVICE_FUNCTIONS and self.first_mismatch is None:
            self.first_mismatch = origins[0]
        return result
