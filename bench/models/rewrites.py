"""In-place rewrites that speed up a network. `acceleration` keeps only those that preserve logits and gradients."""

import math
from collections import Counter
from typing import Any, override

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, pad
from torch.nn.utils.fusion import fuse_conv_bn_eval

from bench.models.winograd import WinogradConv

BLOCK_SIZES = {(1, 1): 4, (1, 2): 4, (1, 4): 4, (3, 2): 2}
"""The side of the pixel blocks that speed up a convolution's input gradient, by its input channels and stride."""
MIN_WINOGRAD_CHANNELS = 128
"""With fewer input or output channels, the transforms take longer than the multiplications that they save."""
MAX_WINOGRAD_WEIGHTS = 2**26
"""The transformed weights are four times as large, so this limits them to 1 GiB."""


def fold_batch_norm(model: nn.Module, sample_inputs: Tensor) -> None:
    """Fold each batch norm of `model` into the convolution that produces its input.

    The pairs are found by tracing a forward pass on `sample_inputs`, so the structure of the module does not matter.
    """
    names = {layer: name for name, layer in model.named_modules() if type(layer) in (nn.Conv2d, nn.BatchNorm2d)}
    calls: list[tuple[nn.Module, Tensor, Tensor]] = []

    def record_call(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        calls.append((layer, inputs[0], output))

    hooks = [layer.register_forward_hook(record_call) for layer in names]
    model(sample_inputs.clone())
    for hook in hooks:
        hook.remove()
    call_counts = Counter(layer for layer, _, _ in calls)
    single_calls = [(layer, layer_input, output) for layer, layer_input, output in calls if call_counts[layer] == 1]
    conv_by_output_id = {id(output): layer for layer, _, output in single_calls if isinstance(layer, nn.Conv2d)}
    for layer, layer_input, _ in single_calls:
        conv = conv_by_output_id.get(id(layer_input))
        if conv is not None and isinstance(layer, nn.BatchNorm2d) and layer.track_running_stats:
            model.set_submodule(names[conv], fuse_conv_bn_eval(conv, layer).requires_grad_(False))
            model.set_submodule(names[layer], nn.Identity())


def _list_plain_convs(model: nn.Module) -> list[tuple[str, Any]]:
    """Return the names and modules of the ungrouped, undilated, zero-padded convolutions that have no hooks."""
    return [
        (name, layer)
        for name, layer in model.named_modules()
        if type(layer) is nn.Conv2d
        and (layer.groups, layer.dilation, layer.padding_mode) == (1, (1, 1), "zeros")
        and not (layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks)
    ]


def use_winograd_convs(model: nn.Module, sample_inputs: Tensor) -> None:
    """Replace the wide 3x3 convolutions of `model` with `WinogradConv`, if `sample_inputs` is on the CPU."""
    convs = [
        (name, layer)
        for name, layer in _list_plain_convs(model)
        if (layer.kernel_size, layer.stride, layer.padding) == ((3, 3), (1, 1), (1, 1))
        and min(layer.in_channels, layer.out_channels) >= MIN_WINOGRAD_CHANNELS
        and layer.weight.dtype == torch.float32
    ]
    if sample_inputs.is_cpu and sum(layer.weight.numel() for _, layer in convs) <= MAX_WINOGRAD_WEIGHTS:
        for name, layer in convs:
            model.set_submodule(name, WinogradConv(layer))


def vectorize_image_gradient(model: nn.Module, sample_inputs: Tensor) -> None:
    """Replace the convolutions of `model` that are listed in `BLOCK_SIZES`, if `sample_inputs` is on the CPU.

    CPU kernels process at least eight channels at once, so most of the work on an image's gradient is wasted.
    """
    if not sample_inputs.is_cpu:
        return
    for name, layer in _list_plain_convs(model):
        is_square = all(
            isinstance(pair, tuple) and pair[0] == pair[1] for pair in (layer.kernel_size, layer.stride, layer.padding)
        )
        if is_square and (layer.in_channels, layer.stride[0]) in BLOCK_SIZES:
            model.set_submodule(name, _ImageConv(layer))


class _ImageConv(nn.Module):
    """Computes the input gradient as a convolution with a channel for each value in a block of pixels."""

    def __init__(self, conv: Any) -> None:
        super().__init__()
        (kernel_size, _), (stride, _) = conv.kernel_size, conv.stride
        self.conv, self.block_size = conv, BLOCK_SIZES[conv.in_channels, stride]
        self.backward_stride = self.block_size // stride
        self.backward_padding = (kernel_size - 1) // stride
        # The kernel index that connects each pixel of a block to each output position that depends on the block.
        output_offsets = torch.arange(-self.backward_padding, self.backward_stride)
        indices = torch.arange(self.block_size)[:, None] - stride * output_offsets
        indices = indices.where((indices >= 0) & (indices < kernel_size), kernel_size)  # The index of the zero padding.
        weight = pad(conv.weight, (0, 1, 0, 1))[:, :, indices[:, None, :, None], indices[None, :, None, :]]
        weight = weight.permute(2, 3, 1, 0, 4, 5).flatten(0, 2)
        self.backward_weight = weight.contiguous(memory_format=torch.channels_last)

    @override
    def forward(self, images: Tensor) -> Any:
        if not images.requires_grad:
            return self.conv(images)
        return _ImageConvFunction.apply(images, self)  # type: ignore[no-untyped-call, unused-ignore]

    def compute_input_gradient(self, gradient: Tensor, height: int, width: int) -> Tensor:
        """Return the gradient for images of `height` and `width`, from the `gradient` of the output."""
        offset, size = self.conv.padding[0], self.block_size
        # The blocks tile the padded image. They must reach its last real pixel, even if no output depends on that.
        padding = [
            max(self.backward_padding, math.ceil((offset + length) / size) * self.backward_stride - output_length)
            for length, output_length in zip((height, width), gradient.shape[2:], strict=True)
        ]
        if padding != [self.backward_padding] * 2:
            gradient = pad(gradient, (0, padding[1] - self.backward_padding, 0, padding[0] - self.backward_padding))
        weight = self.backward_weight.to(gradient.dtype)
        blocks = conv2d(gradient, weight, stride=self.backward_stride, padding=self.backward_padding)
        pixels: Tensor = blocks.unflatten(1, (size, size, -1)).permute(0, 4, 1, 5, 2, 3).flatten(3, 4).flatten(1, 2)
        return pixels[:, offset : offset + height, offset : offset + width].permute(0, 3, 1, 2)


class _ImageConvFunction(torch.autograd.Function):
    """The forward and backward pass of an `_ImageConv`."""

    generate_vmap_rule = True

    @staticmethod
    def forward(images: Tensor, layer: _ImageConv) -> Any:
        return layer.conv(images)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, _ImageConv], output: Tensor) -> None:
        ctx.layer, ctx.image_size = inputs[1], inputs[0].shape[2:]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.layer.compute_input_gradient(gradient, *ctx.image_size), None
