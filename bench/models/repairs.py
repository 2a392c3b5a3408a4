"""Wrappers that restore a usable gradient to the search model, and leave its predictions unchanged."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, override

from torch import Tensor
from torch.overrides import TorchFunctionMode

from bench.core.target import Repair, Repairs
from bench.kit.batching import Model
from bench.kit.losses import SUCCESS_MARGIN
from bench.models.outputs import expand_single_logit

INTERIOR_OFFSET = 1e-6
"""The distance from 0 and 1 at which the `interior` repair differentiates."""
ROOT_OFFSET = 1e-12
"""The value at which the `finite-gradient` repair takes a root of 0."""
OPERATIONS: Mapping[Repair, frozenset[str]] = {
    "ignore-detach": frozenset({"detach", "set_grad_enabled"}),
    "straight-through-cast": frozenset({"byte", "short", "int", "long", "to", "type", "gt", "ge"}),
    "straight-through-clamp": frozenset({"clamp", "clamp_min", "clamp_max", "clip", "hardtanh"}),
    "straight-through-round": frozenset({"round", "floor", "ceil", "trunc", "fix", "sign", "sgn"}),
    "finite-gradient": frozenset({"sqrt", "rsqrt", "pow", "log", "log2", "log10", "acos", "asin", "std"}),
}
"""The torch functions whose backward pass each repair replaces."""


def apply_repairs(model: Model, repairs: Repairs) -> Model:
    """Return `model` wrapped with each of `repairs.names`, or `model` itself if there is none."""
    if "monotone-head" in repairs.names:
        model = _wrap_without_head(model, repairs.logits_index)
    if repairs.names & OPERATIONS.keys():
        model = _wrap_with_backward_overrides(model, repairs.names)
    if "logit-scale" in repairs.names:
        model = _wrap_with_scale(model, repairs.logit_scale)
    if "interior" in repairs.names:
        model = _wrap_with_interior_inputs(model)
    return model


class ForwardTrace(TorchFunctionMode):
    """Records the torch calls of a forward pass.

    Attributes:
        operations: The names of the functions that were called.
        matrices: Copies of the floating-point matrices that they returned, in order.
    """

    def __init__(self) -> None:
        super().__init__()
        self.operations: set[str] = set()
        self.matrices: list[Tensor] = []

    @override
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        self.operations.add(_get_operation_name(func).strip("_"))
        if isinstance(result, Tensor) and result.ndim == 2 and result.is_floating_point():
            self.matrices.append(result.clone())  # The head may operate in place.
        return result

    def list_class_scores(self, outputs: Tensor) -> list[Tensor]:
        """Return the recorded matrices that have the shape of `outputs`, without any rows of batch padding.

        For two classes, a single column counts as the logit of class 1.
        """
        row_count, class_count = outputs.shape
        matrices = [matrix[:row_count] for matrix in self.matrices if len(matrix) >= row_count]
        if class_count == 2:
            matrices = [expand_single_logit(matrix) if matrix.shape[1] == 1 else matrix for matrix in matrices]
        return [matrix for matrix in matrices if matrix.shape[1] == class_count]


class _BackwardOverrides(TorchFunctionMode):
    """Replaces the backward pass of the `OPERATIONS` of the repairs in `names`."""

    def __init__(self, names: frozenset[Repair]) -> None:
        super().__init__()
        self.repair_by_operation = {operation: name for name in names for operation in OPERATIONS.get(name, ())}
        # By the id of an integer or boolean tensor: that tensor, which keeps the id unique, and its float source.
        self.cast_sources: dict[int, tuple[Tensor, Tensor]] = {}

    @override
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = _get_operation_name(func), kwargs or {}
        repair = self.repair_by_operation.get(name.strip("_"))
        inputs = args[0] if args else None
        if repair == "ignore-detach":
            return inputs if isinstance(inputs, Tensor) else None
        if isinstance(inputs, Tensor) and id(inputs) in self.cast_sources:
            result, source = func(*args, **kwargs), self.cast_sources[id(inputs)][1]
            if isinstance(result, Tensor) and result.is_floating_point() and name != "where":
                return func(_attach_identity_gradient(inputs.to(source.dtype), source), *args[1:], **kwargs)
            return result
        if repair is None or not isinstance(inputs, Tensor) or not inputs.requires_grad:
            return func(*args, **kwargs)
        if repair == "straight-through-cast":
            result = func(*args, **kwargs)
            if isinstance(result, Tensor) and not result.is_floating_point() and result.shape == inputs.shape:
                self.cast_sources[id(result)] = result, inputs
            return result
        if repair == "finite-gradient":
            offsets = ROOT_OFFSET * (inputs == 0).to(inputs.dtype) if name.strip("_") in ("sqrt", "pow") else 0
            result = func(_zero_non_finite_gradient(inputs + offsets), *args[1:], **kwargs)
        else:
            result = _attach_identity_gradient(func(inputs.detach().clone(), *args[1:], **kwargs), inputs)
        is_in_place = kwargs.get("inplace") or (name.endswith("_") and not name.endswith("__"))
        return inputs.copy_(result) if is_in_place else result


def _get_operation_name(function: Callable[..., Any]) -> str:
    """Return the name of `function`, without the overload suffix that it has in an exported program."""
    return str(getattr(function, "__name__", "")).partition(".")[0]


def _attach_identity_gradient(values: Tensor, inputs: Tensor) -> Tensor:
    """Return `values` with the gradient of `inputs`: the straight-through estimator."""
    return values.detach() + (inputs - inputs.detach()).nan_to_num()


def _zero_non_finite_gradient(inputs: Tensor) -> Tensor:
    """Return a copy of `inputs` whose backward pass replaces NaN and infinity with zero."""
    inputs = inputs.clone()
    if inputs.requires_grad:
        inputs.register_hook(lambda gradient: gradient.nan_to_num(0, 0, 0))  # type: ignore[no-untyped-call, unused-ignore]
    return inputs


def _wrap_with_backward_overrides(model: Model, names: frozenset[Repair]) -> Model:
    def call_with_overrides(images: Tensor) -> Tensor:
        if not images.requires_grad:
            return model(images)
        if "finite-gradient" in names:
            images = _zero_non_finite_gradient(images)
        with _BackwardOverrides(names):
            return model(images)

    return call_with_overrides


def _wrap_with_interior_inputs(model: Model) -> Model:
    def call_in_interior(images: Tensor) -> Tensor:
        if not images.requires_grad:
            return model(images)
        return model(_attach_identity_gradient(images.clamp(INTERIOR_OFFSET, 1 - INTERIOR_OFFSET), images))

    return call_in_interior


def _wrap_with_scale(model: Model, logit_scale: float) -> Model:
    return lambda images: model(images) * logit_scale


def _wrap_without_head(model: Model, logits_index: int) -> Model:
    def call_without_head(images: Tensor) -> Tensor:
        with ForwardTrace() as trace:
            outputs = model(images)
        class_scores = trace.list_class_scores(outputs)
        if logits_index >= len(class_scores):  # The model split the batch.
            return outputs
        logits: Tensor = class_scores[logits_index].float()
        # A saturated head turns different logits into a tie. The class that it then predicts must stay the largest.
        predictions = outputs.argmax(1, keepdim=True)
        deficits = logits.data.amax(1, keepdim=True) - logits.data.gather(1, predictions)
        return logits.scatter_add(1, predictions, deficits + 2 * SUCCESS_MARGIN * (deficits > 0))

    return call_without_head
