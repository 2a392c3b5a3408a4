"""The networks of MadryLab's MNIST and CIFAR-10 challenges (Madry et al., 2018), and their TensorFlow names."""

from collections.abc import Callable, Iterator

from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, pad

LEAKY_RELU_SLOPE = 0.1
BATCH_NORM_EPS = 1e-3
WIDTHS = (16, 160, 320, 640)
UNITS_PER_STAGE = 5

NamedVariables = Iterator[tuple[str, Tensor]]


class MNISTNetwork(nn.Module):
    """Two convolutions and two dense layers. The features are flattened in TensorFlow's channels-last order."""

    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential()
        for in_channels, out_channels in ((1, 32), (32, 64)):
            self.features.extend([nn.Conv2d(in_channels, out_channels, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)])
        self.head = nn.Sequential(nn.Linear(3136, 1024), nn.ReLU(), nn.Linear(1024, 10))

    def forward(self, images: Tensor) -> Tensor:
        """Return the logits of `images`, which are in [0, 1]."""
        logits: Tensor = self.head(self.features(images).permute(0, 2, 3, 1).flatten(1))
        return logits

    def iterate_variables(self) -> NamedVariables:
        """Yield each weight with the name of its TensorFlow variable."""
        for index, weight in enumerate(self.parameters()):
            yield f"Variable_{index}".removesuffix("_0"), weight


def _build_activation(width: int) -> list[nn.Module]:
    return [nn.BatchNorm2d(width, BATCH_NORM_EPS), nn.LeakyReLU(LEAKY_RELU_SLOPE)]


def _iterate_norm_variables(scope: str, norm: nn.Module) -> NamedVariables:
    attributes = {"gamma": "weight", "beta": "bias", "moving_mean": "running_mean", "moving_variance": "running_var"}
    return ((f"{scope}/BatchNorm/{name}", getattr(norm, attribute)) for name, attribute in attributes.items())


class ResidualUnit(nn.Module):
    """A pre-activation residual unit, whose shortcut has no weights.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        stride: The stride of the first convolution.
        shares_activation: Whether the shortcut starts after the first activation, and not at the input.
    """

    def __init__(self, in_channels: int, out_channels: int, stride: int, shares_activation: bool) -> None:
        super().__init__()
        self.stride, self.shares_activation = stride, shares_activation
        self.channel_padding = (out_channels - in_channels) // 2
        self.activate = nn.Sequential(*_build_activation(in_channels))
        # TensorFlow pads a strided convolution at the bottom and right only.
        first_conv = nn.Conv2d(in_channels, out_channels, 3, stride, 1 if stride == 1 else 0, bias=False)
        self.body = nn.Sequential(
            first_conv, *_build_activation(out_channels), nn.Conv2d(out_channels, out_channels, 3, 1, 1, bias=False)
        )

    def forward(self, features: Tensor) -> Tensor:
        """Return the sum of the residual and the pooled, zero-padded shortcut."""
        activated = self.activate(features)
        shortcut = activated if self.shares_activation else features
        if self.stride > 1:
            activated, shortcut = pad(activated, (0, 1, 0, 1)), avg_pool2d(shortcut, self.stride)
        residual: Tensor = self.body(activated)
        if self.channel_padding:
            shortcut = pad(shortcut, (0, 0, 0, 0, self.channel_padding, self.channel_padding))
        return residual + shortcut

    def iterate_variables(self, scope: str) -> NamedVariables:
        """Yield each weight with the name of its TensorFlow variable under `scope`."""
        activation_type = "shared" if self.shares_activation else "residual_only"
        yield from _iterate_norm_variables(f"{scope}/{activation_type}_activation", self.activate[0])
        yield f"{scope}/sub1/conv1/DW", self.body[0].get_parameter("weight")
        yield from _iterate_norm_variables(f"{scope}/sub2", self.body[1])
        yield f"{scope}/sub2/conv2/DW", self.body[3].get_parameter("weight")


class CIFAR10Network(nn.Module):
    """The wide ResNet that is usually called WRN-34-10. It standardizes each image."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Conv2d(3, WIDTHS[0], 3, 1, 1, bias=False)
        self.units = nn.Sequential()
        for stage, width in enumerate(WIDTHS[1:]):
            self.units.append(ResidualUnit(WIDTHS[stage], width, 2 if stage else 1, shares_activation=not stage))
            self.units.extend(
                ResidualUnit(width, width, 1, shares_activation=False) for _ in range(UNITS_PER_STAGE - 1)
            )
        self.activate = nn.Sequential(*_build_activation(WIDTHS[-1]))
        self.head = nn.Linear(WIDTHS[-1], 10)

    def forward(self, images: Tensor) -> Tensor:
        """Return the logits of `images`, which are in [0, 1]."""
        centered = 255 * (images - images.mean((1, 2, 3), keepdim=True))
        variance = centered.square().mean((1, 2, 3), keepdim=True).clamp(min=1 / images.shape[1:].numel())
        logits: Tensor = self.head(self.activate(self.units(self.stem(centered * variance.rsqrt()))).mean((2, 3)))
        return logits

    def iterate_variables(self) -> NamedVariables:
        """Yield each weight with the name of its TensorFlow variable."""
        yield "input/init_conv/DW", self.stem.weight
        for index, unit in enumerate(self.units):
            assert isinstance(unit, ResidualUnit)
            yield from unit.iterate_variables(f"unit_{1 + index // UNITS_PER_STAGE}_{index % UNITS_PER_STAGE}")
        yield from _iterate_norm_variables("unit_last", self.activate[0])
        yield "logit/DW", self.head.weight
        yield "logit/biases", self.head.bias


Network = MNISTNetwork | CIFAR10Network


def load_tensorflow_weights(network: Network, read_variable: Callable[[str], Tensor]) -> None:
    """Copy TensorFlow's variables into `network`.

    Args:
        network: The network to modify.
        read_variable: Returns a variable by name, in TensorFlow's layout: (height, width, in, out) or (in, out).

    Raises:
        ValueError: If a variable has the wrong shape.
    """
    for name, weight in network.iterate_variables():
        variable = read_variable(name)
        variable = variable.permute(3, 2, 0, 1) if variable.ndim == 4 else variable.t()
        if variable.shape != weight.shape:
            raise ValueError(f"{name} must have shape {tuple(weight.shape)}, got {tuple(variable.shape)}")
        weight.detach().copy_(variable)
