"""Conditions any class-conditional generator on a target class as well as a source class."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from .generator import build_zero_embedding, get_latent_size

TRACE_BATCH_SIZE = 30
"""The samples on which a generator runs once, to find its layers' output shapes and scales."""
MODE_SCALE = 3
"""The factor on the modes' embeddings. It multiplies their learning rate, as each of them sees few images."""


def compute_pair_indices(sources: Tensor, targets: Tensor | None, class_count: int) -> Tensor:
    """Return the index of each (source, target) pair. Without `targets`, it is that of (source, source)."""
    return sources * class_count + (sources if targets is None else targets)


def select_modes(noise: Tensor, mode_count: int) -> Tensor:
    """Return the mode that each row of `noise` selects, by its last value. The modes are equally likely."""
    quantiles: Tensor = torch.special.ndtr(noise[:, -1])
    return (quantiles * mode_count).long().clamp(max=mode_count - 1)


class ClassPairModulation(nn.Module):
    """A learned change to one layer's output: the sum of an embedding of the class pair and one of the target class.

    Args:
        shape: The shape of the layer's output for one image.
        class_count: The number of classes.
        per_position: Whether each position gets an offset. Otherwise each channel gets a gain and an offset.
        offset_scale: The factor on the offsets. It is stored as the buffer `spread`.
        per_pair: Whether the first embedding has a row for each pair. Otherwise it has one for each source class.
    """

    spread: Tensor

    def __init__(
        self,
        shape: Sequence[int],
        class_count: int,
        per_position: bool,
        offset_scale: float = 1.0,
        per_pair: bool = True,
    ) -> None:
        super().__init__()
        self.shape = tuple(shape) if per_position else (2 * shape[0], *[1] * (len(shape) - 1))
        self.per_position, self.class_count = per_position, class_count
        self.pairs_per_row = 1 if per_pair else class_count
        self.by_pair = build_zero_embedding(class_count**2 // self.pairs_per_row, math.prod(self.shape))
        self.by_target = build_zero_embedding(class_count, math.prod(self.shape))
        self.register_buffer("spread", torch.tensor(offset_scale).half().float())

    def forward(self, features: Tensor, pair_indices: Tensor, addend: Tensor | None = None) -> Tensor:
        """Return `features`, modulated for each image's pair from `compute_pair_indices`, and by `addend` if set."""
        modulation = self.by_pair(pair_indices // self.pairs_per_row) + self.by_target(pair_indices % self.class_count)
        if addend is not None:
            modulation = modulation + addend
        modulation = modulation.view(-1, *self.shape)
        if self.per_position:
            return torch.add(features, modulation * self.spread)
        gain, offset = modulation.chunk(2, 1)
        return torch.addcmul(offset * self.spread, features, 1 + gain)


class ModulatedGenerator(nn.Module):
    """G(z, source, target). The modulations start at zero, so its initial output is exactly that of `base`.

    Args:
        base: The generator G(z, source).
        class_count: The number of classes.
        device: The device of the result.
        mode_count: If above 1, the noise also selects one of this many further modulations of each class pair.

    Attributes:
        layer_names: The modulated layers of `base`, in call order.
        steers: The modulation of the noise, followed by that of each layer.
        modes: For each of `steers`, the embedding of each mode of each class pair. Empty if `mode_count` is 1.
    """

    def __init__(self, base: nn.Module, class_count: int, device: torch.device, mode_count: int = 1) -> None:
        super().__init__()
        self.base, self.class_count, self.mode_count = base.to(device), class_count, mode_count
        self.latent = get_latent_size(base)
        noise = torch.randn(TRACE_BATCH_SIZE, self.latent, generator=torch.Generator().manual_seed(0)).to(device)
        outputs = _trace_layer_outputs(base, noise, torch.arange(TRACE_BATCH_SIZE, device=device) % class_count)
        self.layer_names = list(outputs)
        modulations = [ClassPairModulation([self.latent], class_count, per_position=True)]
        for index, output in enumerate(outputs.values()):
            per_position = index in (0, len(outputs) - 1) or output.ndim == 2
            modulations.append(ClassPairModulation(output.shape[1:], class_count, per_position, float(output.std())))
        self.steers = nn.ModuleList(modulations).to(device)
        sizes = [math.prod(modulation.shape) for modulation in modulations] if mode_count > 1 else []
        self.modes = nn.ModuleList(build_zero_embedding(class_count**2 * mode_count, size) for size in sizes).to(device)

    def forward(self, noise: Tensor, sources: Tensor, targets: Tensor | None, mode_gain: Tensor | float = 1) -> Tensor:
        """Generate images of the classes `sources` that are to be classified as `targets`.

        A `mode_gain` of 0 disables the modes.
        """
        pair_indices = compute_pair_indices(sources, targets, self.class_count)
        mode_indices = pair_indices * self.mode_count + select_modes(noise, self.mode_count)

        def modulate(index: int, features: Tensor) -> Tensor:
            addend = mode_gain * MODE_SCALE * self.modes[index](mode_indices) if self.modes else None
            modulated: Tensor = self.steers[index](features, pair_indices, addend)
            return modulated

        def modulate_output(index: int, layer: nn.Module, inputs: object, output: Tensor) -> Tensor:
            return modulate(index, output)

        hooks = [
            self.base.get_submodule(name).register_forward_hook(partial(modulate_output, index))
            for index, name in enumerate(self.layer_names, 1)
        ]
        try:
            images: Tensor = self.base(modulate(0, noise), sources)
        finally:
            for hook in hooks:
                hook.remove()
        return images


@torch.no_grad()
def _trace_layer_outputs(generator: nn.Module, noise: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """Return, in call order, the output of each linear or convolutional layer that runs once, on the whole batch."""
    outputs: dict[str, list[Tensor]] = defaultdict(list)

    def record_output(name: str, layer: nn.Module, inputs: object, output: Tensor) -> None:
        outputs[name].append(output.clone())

    hooks = [
        layer.register_forward_hook(partial(record_output, name))
        for name, layer in generator.named_modules()
        if isinstance(layer, nn.Linear | nn.Conv2d | nn.ConvTranspose2d)
    ]
    generator(noise, labels)
    for hook in hooks:
        hook.remove()
    return {name: calls[0] for name, calls in outputs.items() if len(calls) == 1 and len(calls[0]) == len(noise)}
