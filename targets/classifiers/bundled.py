"""The bundled targets. `bench list targets` prints these docstrings."""

from pathlib import Path

from torch import nn

from bench.training import load_trained


def load_bundled(name: str) -> nn.Module:
    """Load the trained network in `weights/NAME.safetensors`."""
    network: nn.Module = load_trained(Path(__file__).parents[1] / "weights" / f"{name}.safetensors")
    return network


def mnist_robust() -> nn.Module:
    """99.24% clean. Bundled (MIT): a ConvNet trained against PGD at linf 0.3."""
    return load_bundled("mnist-robust")


def mnist_standard() -> nn.Module:
    """99.44% clean. Bundled (MIT): a ConvNet with no defense."""
    return load_bundled("mnist-standard")


def cifar10_robust() -> nn.Module:
    """74.51% clean. Bundled (MIT): a small ResNet trained against N-FGSM at linf 8/255."""
    return load_bundled("cifar10-robust")


def cifar10_standard() -> nn.Module:
    """86.87% clean. Bundled (MIT): a ConvNet with no defense."""
    return load_bundled("cifar10-standard")
