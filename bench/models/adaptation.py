"""Copies a user's classifier, and wraps the copy if it does not map every batch to a matrix of float32 logits."""

from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from typing import Any, Self, override

import torch
from torch import Tensor, nn

from bench.models.outputs import Outputs, call_in_batches, expand_single_logit, flatten_outputs, select_logits_path
from bench.utils.errors import wrap_user_errors
from bench.utils.hashing import is_quantized_layer

METADATA_ATTRIBUTES = ("class_names", "input_size")
"""The optional attributes that describe a model's outputs and inputs. Every wrapper passes them through."""


def copy_metadata(source: object, wrapper: nn.Module) -> None:
    """Give `wrapper` those of the `METADATA_ATTRIBUTES` that `source` has."""
    for attribute in METADATA_ATTRIBUTES:
        if hasattr(source, attribute):
            setattr(wrapper, attribute, getattr(source, attribute))


class AdaptedModel(nn.Module):
    """Returns the float32 logits of a network, for any batch size.

    Attributes:
        network: The user's module.
        input_dtype: The dtype that `network` takes.
        logits_path: The path of the logits in the outputs of `network`.
        min_batch_size: The smallest batch that `network` accepts.
        single_output: How a single column is expanded to two classes, if it is: "logit" or "probability".
        has_float16_weights: Whether the gradient needs loss scaling.
    """

    def __init__(
        self,
        network: nn.Module,
        input_dtype: torch.dtype,
        logits_path: str,
        min_batch_size: int,
        single_output: str | None,
    ) -> None:
        super().__init__()
        self.network, self.input_dtype, self.logits_path = network, input_dtype, logits_path
        self.min_batch_size, self.single_output = min_batch_size, single_output
        self.has_float16_weights = any(parameter.dtype == torch.float16 for parameter in network.parameters())
        copy_metadata(network, self)

    @override
    def to(self, *args: Any, **kwargs: Any) -> Self:
        self.network = self.network.to(*args, **kwargs)  # An exported program returns a new module.
        return self

    @override
    def forward(self, images: Tensor) -> Tensor:
        is_scaled = self.has_float16_weights and images.requires_grad
        scores = _call_with_loss_scaling(self._compute_scores, images) if is_scaled else self._compute_scores(images)
        if self.single_output == "probability":
            return torch.cat([1 - scores, scores], 1)
        return expand_single_logit(scores) if self.single_output == "logit" else scores

    def _compute_scores(self, images: Tensor) -> Tensor:
        outputs = call_in_batches(self.network, images.to(self.input_dtype), self.min_batch_size, None)
        scores = flatten_outputs(outputs)[self.logits_path].to(images.device, torch.float32)
        return scores[:, None] if scores.ndim == 1 else scores.flatten(1)


def _call_with_loss_scaling(model: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
    """Call `model` so that its backward pass starts from rows of magnitude 1, which float16 does not round to 0."""
    scales = [images.new_ones(len(images), 1)]

    def scale_gradient(gradient: Tensor) -> Tensor:
        scales[0] = gradient.abs().amax(1, keepdim=True).clamp(min=torch.finfo(gradient.dtype).tiny)
        return gradient / scales[0]

    inputs = images.clone()
    scores = model(inputs.clone())
    if scores.requires_grad:
        inputs.register_hook(lambda gradient: gradient * scales[0][..., None, None])
        scores.register_hook(scale_gradient)
    return scores


class QuantizedModel(nn.Module):
    """Runs a `torch.ao` quantized network on the CPU, which alone has its kernels. It has no gradient.

    Attributes:
        network: The quantized network.
        max_batch_size: 1 under dynamic quantization, whose activation scales depend on the whole batch. Else None.
    """

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        is_dynamic = any(".quantized.dynamic" in type(layer).__module__ for layer in network.modules())
        self.max_batch_size = 1 if is_dynamic else None
        copy_metadata(network, self)

    @override
    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Ignore changes of device, dtype and memory format."""
        return self

    @override
    def forward(self, images: Tensor) -> Outputs:
        # `data` instead of `detach`, which a gradient repair would override.
        outputs = flatten_outputs(call_in_batches(self.network, images.data.cpu(), 1, self.max_batch_size))
        return {path: tensor.to(images.device) for path, tensor in outputs.items()}


def copy_model(name: str, original: nn.Module, device: torch.device, *, keeps_dtypes: bool = False) -> nn.Module:
    """Return a frozen copy of `original` on `device`, in eval mode, and in float32 unless `keeps_dtypes` is set.

    Raises:
        UsageError: If the target `name` cannot be copied.
    """

    def build_copy() -> nn.Module:
        # Pruning and `weight_norm` store a computed weight, which `deepcopy` rejects because it is not a graph leaf.
        attributes = (value for layer in original.modules() for value in (*vars(layer).values(), *layer.buffers(False)))
        memo = {id(value): value.detach().clone() for value in attributes if getattr(value, "grad_fn", None)}
        model = deepcopy(original, memo)
        if any(map(is_quantized_layer, model.modules())):
            model = QuantizedModel(model)
        return (model if keeps_dtypes else model.float()).eval().requires_grad_(False).to(device)

    return wrap_user_errors(build_copy, f"cannot copy {name}")


@torch.no_grad()
def adapt_model(name: str, original: nn.Module, images: Tensor, class_count: int) -> nn.Module:
    """Return a copy of `original` that maps any batch to logits. It has no wrapper if it needs none.

    A model that fails on `images` or returns no scores is only copied, so that validation reports the cause.

    Args:
        name: The target's name, for error messages.
        original: The user's module, which is not modified.
        images: At least two images to probe the model with, on the device for the copy.
        class_count: The number of classes in the dataset.

    Raises:
        UsageError: If `original` cannot be copied, or if its logits are ambiguous.
    """
    model, input_dtype, keeps_dtypes = copy_model(name, original, images.device), torch.float32, False
    output = _try_call(model, images)
    dtypes = {parameter.dtype for parameter in original.parameters() if parameter.is_floating_point()}
    if output is None and dtypes - {torch.float32}:
        # The model casts to its own dtype in `forward`, or has constants of that dtype.
        native_model, keeps_dtypes = copy_model(name, original, images.device, keeps_dtypes=True), True
        for input_dtype in (torch.float32, *sorted(dtypes - {torch.float32}, key=str)):
            if (output := _try_call(native_model, images.to(input_dtype))) is not None:
                model = native_model
                break
    outputs = flatten_outputs(output)
    output_count = len(getattr(original, "class_names", None) or range(class_count))
    logits_path = select_logits_path(name, outputs, len(images), output_count)
    if logits_path is None:
        return model

    scores, single_output = outputs[logits_path], None
    if scores[0].numel() == 1 and class_count == 2:
        single_output = "probability" if ((scores >= 0) & (scores <= 1)).all() else "logit"
    single_scores = flatten_outputs(_try_call(model, images[:1].to(input_dtype))).get(logits_path)
    accepts_one_image = single_scores is not None and single_scores.shape == scores[:1].shape
    is_matrix = isinstance(output, Tensor) and output.ndim == 2 and output.dtype != torch.float64
    if is_matrix and accepts_one_image and not keeps_dtypes and single_output is None:
        return model
    return AdaptedModel(model, input_dtype, logits_path, 1 if accepts_one_image else 2, single_output).eval()


def _try_call(model: nn.Module, images: Tensor) -> object:
    """Return the output of `model`, or None if it raises."""
    with suppress(Exception):
        return model(images.clone())
    return None
