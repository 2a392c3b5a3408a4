"""The CIFAR-10 residual networks of RobustBench's model zoo, with the parameter names of its checkpoints."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple, override

from torch import Tensor, nn

CLASS_COUNT = 10
STAGE_STRIDES = (1, 2, 2, 2)
RESNET_WIDTHS = (64, 128, 256, 512)


class LayerNames(NamedTuple):
    """The names of the layers of a `PreActivationBlock` in one family of checkpoints."""

    first_norm: str
    first_conv: str
    second_norm: str
    second_conv: str
    shortcut: str


WIDE_RESNET_NAMES = LayerNames("bn1", "conv1", "bn2", "conv2", "convShortcut")
PREACT_RESNET_NAMES = LayerNames("bn1", "conv1", "bn2", "conv2", "shortcut")
DEEPMIND_WIDE_RESNET_NAMES = LayerNames("batchnorm_0", "conv_0", "batchnorm_1", "conv_1", "shortcut")
DEEPMIND_PREACT_RESNET_NAMES = LayerNames("batchnorm_0", "conv_2d_1", "batchnorm_1", "conv_2d_2", "shortcut")


def _build_conv(input_width: int, output_width: int, kernel_size: int = 3, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(input_width, output_width, kernel_size, stride, kernel_size // 2, bias=False)


class PreActivationBlock(nn.Module):
    """Two rounds of batch normalization, activation and convolution, and a shortcut (He et al., 2016).

    Args:
        input_width: The number of input channels.
        output_width: The number of output channels.
        stride: The stride of the first convolution and of the shortcut.
        names: The names of the layers.
        is_shortcut_activated: Whether a shortcut that changes the shape takes the input after the first activation.
    """

    def __init__(
        self, input_width: int, output_width: int, stride: int, names: LayerNames, is_shortcut_activated: bool
    ) -> None:
        super().__init__()
        self.names, self.is_shortcut_activated = names, is_shortcut_activated
        is_deepmind = names in (DEEPMIND_WIDE_RESNET_NAMES, DEEPMIND_PREACT_RESNET_NAMES)
        self.activation = nn.SiLU() if is_deepmind else nn.ReLU()
        # DeepMind's networks pad a strided convolution as TensorFlow does: only at the right and the bottom.
        pads_at_end = is_deepmind and stride == 2
        self.pad = nn.ZeroPad2d((0, 1, 0, 1)) if pads_at_end else nn.Identity()
        padding = 0 if pads_at_end else 1
        self.add_module(names.first_norm, nn.BatchNorm2d(input_width))
        self.add_module(names.first_conv, nn.Conv2d(input_width, output_width, 3, stride, padding, bias=False))
        self.add_module(names.second_norm, nn.BatchNorm2d(output_width))
        self.add_module(names.second_conv, _build_conv(output_width, output_width))
        self.has_projection = input_width != output_width
        self.is_shortcut_padded = names == DEEPMIND_PREACT_RESNET_NAMES
        if self.has_projection:
            kernel_size = 3 if self.is_shortcut_padded else 1
            projection = nn.Conv2d(input_width, output_width, kernel_size, stride, bias=False)
            self.add_module(names.shortcut, nn.Sequential(projection) if names == PREACT_RESNET_NAMES else projection)

    @override
    def forward(self, features: Tensor) -> Tensor:
        first_norm, first_conv, second_norm, second_conv = map(self.get_submodule, self.names[:4])
        activated = self.activation(first_norm(features))
        residual: Tensor = second_conv(self.activation(second_norm(first_conv(self.pad(activated)))))
        if self.has_projection:
            features = activated if self.is_shortcut_activated else features
            features = self.pad(features) if self.is_shortcut_padded else features
            features = self.get_submodule(self.names.shortcut)(features)
        return features + residual


def _build_stages(
    input_width: int, widths: Sequence[int], block_count: int, names: LayerNames, is_shortcut_activated: bool
) -> list[nn.Sequential]:
    """Build one stage of `block_count` blocks for each of `widths`. All but the first halve the resolution."""
    stages = []
    for width, stride in zip(widths, STAGE_STRIDES, strict=False):
        blocks = [PreActivationBlock(input_width, width, stride, names, is_shortcut_activated)]
        blocks += [PreActivationBlock(width, width, 1, names, is_shortcut_activated) for _ in range(block_count - 1)]
        stages.append(nn.Sequential(*blocks))
        input_width = width
    return stages


def _chain(**layers: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(layers))


def _build_pooling() -> nn.Sequential:
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())


def build_wide_resnet(depth: int, width: int) -> nn.Sequential:
    """Build WRN-`depth`-`width` (Zagoruyko and Komodakis, 2016), in the layout of TRADES."""
    stages = _build_stages(16, (16 * width, 32 * width, 64 * width), (depth - 4) // 6, WIDE_RESNET_NAMES, True)
    return _chain(
        conv1=_build_conv(3, 16),
        **{f"block{number}": _chain(layer=stage) for number, stage in enumerate(stages, 1)},
        bn1=nn.BatchNorm2d(64 * width),
        activation=nn.ReLU(),
        pooling=_build_pooling(),
        fc=nn.Linear(64 * width, CLASS_COUNT),
    )


def build_deepmind_wide_resnet(depth: int, width: int) -> nn.Sequential:
    """Build WRN-`depth`-`width` with SiLU, in the layout of Gowal et al. (2020)."""
    stages = _build_stages(16, (16 * width, 32 * width, 64 * width), (depth - 4) // 6, DEEPMIND_WIDE_RESNET_NAMES, True)
    return _chain(
        init_conv=_build_conv(3, 16),
        layer=nn.Sequential(*(_chain(block=stage) for stage in stages)),
        batchnorm=nn.BatchNorm2d(64 * width),
        activation=nn.SiLU(),
        pooling=_build_pooling(),
        logits=nn.Linear(64 * width, CLASS_COUNT),
    )


def build_preact_resnet(is_fully_activated: bool) -> nn.Sequential:
    """Build PreActResNet-18. If `is_fully_activated`, its shortcuts and its head take activated features."""
    stages = _build_stages(64, RESNET_WIDTHS, 2, PREACT_RESNET_NAMES, is_fully_activated)
    final_layers = {"bn": nn.BatchNorm2d(512), "activation": nn.ReLU()} if is_fully_activated else {}
    return _chain(
        conv1=_build_conv(3, 64),
        **{f"layer{number}": stage for number, stage in enumerate(stages, 1)},
        **final_layers,
        pooling=_build_pooling(),
        linear=nn.Linear(512, CLASS_COUNT),
    )


def build_deepmind_preact_resnet() -> nn.Sequential:
    """Build PreActResNet-18 with SiLU, in the layout of Rebuffi et al. (2021)."""
    stages = _build_stages(64, RESNET_WIDTHS, 2, DEEPMIND_PREACT_RESNET_NAMES, False)
    return _chain(
        conv_2d=_build_conv(3, 64),
        **{f"layer_{index}": stage for index, stage in enumerate(stages)},
        batchnorm=nn.BatchNorm2d(512),
        activation=nn.SiLU(),
        pooling=_build_pooling(),
        logits=nn.Linear(512, CLASS_COUNT),
    )
