"""The WideResNet and PreActResNet CIFAR-10 models of RobustBench (Croce et al., 2021), from its cached checkpoints."""

import math
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple, override

import torch
from torch import Tensor, nn

from bench.utils.checkpoints import read_checkpoint
from bench.utils.errors import build_unknown_name_error, check_usage, wrap_user_errors

from ..datasets.cifar10 import CIFAR10 as CIFAR10_DATASET
from .robustbench_networks import (
    build_deepmind_preact_resnet,
    build_deepmind_wide_resnet,
    build_preact_resnet,
    build_wide_resnet,
)

ThreatModel = Literal["Linf", "L2", "corruptions"]
type Moments = tuple[tuple[float, ...], tuple[float, ...]]

IDENTITY: Moments = (0.0, 0.0, 0.0), (1.0, 1.0, 1.0)
SYMMETRIC: Moments = (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)
CIFAR10: Moments = (0.4914, 0.4822, 0.4465), (0.2471, 0.2435, 0.2616)
CIFAR10_ROUNDED: Moments = (0.491, 0.482, 0.447), (0.247, 0.243, 0.262)
CIFAR10_EXACT: Moments = (0.49139976, 0.48215856, 0.44653091), (0.24703225, 0.24348516, 0.26158784)


class Architecture(NamedTuple):
    """A network and its input normalization.

    Attributes:
        build: Builds the network.
        moments: The mean and standard deviation of each channel. None standardizes each image by its own.
    """

    build: Callable[[], nn.Sequential]
    moments: Moments | None


def _define_wide(depth: int, width: int, moments: Moments | None = IDENTITY) -> Architecture:
    return Architecture(partial(build_wide_resnet, depth, width), moments)


def _define_deepmind_wide(depth: int, width: int) -> Architecture:
    return Architecture(partial(build_deepmind_wide_resnet, depth, width), CIFAR10)


def _define_preact(moments: Moments, is_fully_activated: bool) -> Architecture:
    return Architecture(partial(build_preact_resnet, is_fully_activated), moments)


_DEEPMIND_PREACT = Architecture(build_deepmind_preact_resnet, CIFAR10)
_MODELS: list[tuple[ThreatModel, Architecture, str]] = [
    ("Linf", _define_preact(IDENTITY, False), "Andriushchenko2020Understanding"),
    ("Linf", _define_preact(CIFAR10, False), "Wong2020Fast"),
    ("Linf", _DEEPMIND_PREACT, "Gowal2021Improving_R18_ddpm_100m Rebuffi2021Fixing_R18_ddpm"),
    ("Linf", _DEEPMIND_PREACT, "Rade2021Helper_R18_ddpm Rade2021Helper_R18_extra"),
    ("Linf", _define_wide(28, 4, None), "Ding2020MMA"),
    ("Linf", _define_wide(28, 10), "Carmon2019Unlabeled Sehwag2020Hydra Sridhar2021Robust Standard"),
    ("Linf", _define_wide(28, 10), "Wang2020Improving Wu2020Adversarial_extra Zhang2020Geometry"),
    ("Linf", _define_wide(28, 10, SYMMETRIC), "Hendrycks2019Using"),
    ("Linf", _define_wide(34, 10), "Addepalli2021Towards_WRN34 Addepalli2022Efficient_WRN_34_10"),
    ("Linf", _define_wide(34, 10), "Chen2021LTD_WRN34_10 Chen2024Data_WRN_34_10 Cui2020Learnable_34_10"),
    ("Linf", _define_wide(34, 10), "Cui2023Decoupled_WRN-34-10 Huang2020Self Jia2022LAS-AT_34_10"),
    ("Linf", _define_wide(34, 10), "Sehwag2021Proxy Sitawarin2020Improving Wu2020Adversarial"),
    ("Linf", _define_wide(34, 10), "Zhang2019Theoretically Zhang2019You Zhang2020Attacks"),
    ("Linf", _define_wide(34, 10, CIFAR10), "Chen2020Efficient"),
    ("Linf", _define_wide(34, 15), "Sridhar2021Robust_34_15"),
    ("Linf", _define_wide(34, 20), "Chen2021LTD_WRN34_20 Chen2024Data_WRN_34_20 Cui2020Learnable_34_20"),
    ("Linf", _define_wide(34, 20, CIFAR10), "Rice2020Overfitting"),
    ("Linf", _define_wide(70, 16), "Jia2022LAS-AT_70_16"),
    ("Linf", _define_deepmind_wide(28, 10), "Cui2023Decoupled_WRN-28-10 Gowal2020Uncovering_28_10_extra"),
    ("Linf", _define_deepmind_wide(28, 10), "Gowal2021Improving_28_10_ddpm_100m Pang2022Robustness_WRN28_10"),
    ("Linf", _define_deepmind_wide(28, 10), "Rade2021Helper_ddpm Rebuffi2021Fixing_28_10_cutmix_ddpm"),
    ("Linf", _define_deepmind_wide(28, 10), "Wang2023Better_WRN-28-10 Xu2023Exploring_WRN-28-10"),
    ("Linf", _define_deepmind_wide(34, 10), "Rade2021Helper_extra"),
    ("Linf", _define_deepmind_wide(34, 20), "Gowal2020Uncovering_34_20"),
    ("Linf", _define_deepmind_wide(70, 16), "Gowal2020Uncovering_70_16 Gowal2020Uncovering_70_16_extra"),
    ("Linf", _define_deepmind_wide(70, 16), "Gowal2021Improving_70_16_ddpm_100m Pang2022Robustness_WRN70_16"),
    ("Linf", _define_deepmind_wide(70, 16), "Rebuffi2021Fixing_70_16_cutmix_ddpm Wang2023Better_WRN-70-16"),
    ("Linf", _define_deepmind_wide(70, 16), "Rebuffi2021Fixing_70_16_cutmix_extra"),
    ("Linf", _define_deepmind_wide(82, 8), "Bartoldson2024Adversarial_WRN-82-8"),
    ("Linf", _define_deepmind_wide(94, 16), "Bartoldson2024Adversarial_WRN-94-16"),
    ("Linf", _define_deepmind_wide(106, 16), "Rebuffi2021Fixing_106_16_cutmix_ddpm"),
    ("L2", _define_preact(CIFAR10, True), "Rice2020Overfitting"),
    ("L2", _DEEPMIND_PREACT, "Rade2021Helper_R18_ddpm Rebuffi2021Fixing_R18_cutmix_ddpm"),
    ("L2", _define_wide(28, 4, None), "Ding2020MMA"),
    ("L2", _define_wide(28, 10), "Standard"),
    ("L2", _define_wide(28, 10, CIFAR10_ROUNDED), "Rony2019Decoupling"),
    ("L2", _define_wide(34, 10), "Sehwag2021Proxy Wu2020Adversarial"),
    ("L2", _define_wide(34, 10, CIFAR10_EXACT), "Augustin2020Adversarial_34_10 Augustin2020Adversarial_34_10_extra"),
    ("L2", _define_deepmind_wide(28, 10), "Rebuffi2021Fixing_28_10_cutmix_ddpm Wang2023Better_WRN-28-10"),
    ("L2", _define_deepmind_wide(70, 16), "Gowal2020Uncovering Gowal2020Uncovering_extra Wang2023Better_WRN-70-16"),
    ("L2", _define_deepmind_wide(70, 16), "Rebuffi2021Fixing_70_16_cutmix_ddpm Rebuffi2021Fixing_70_16_cutmix_extra"),
    ("corruptions", _define_preact(CIFAR10, True), "Kireev2021Effectiveness_AugMixNoJSD Kireev2021Effectiveness_RLAT"),
    ("corruptions", _define_preact(CIFAR10, True), "Kireev2021Effectiveness_Gauss50percent"),
    ("corruptions", _define_preact(CIFAR10, True), "Kireev2021Effectiveness_RLATAugMix"),
    ("corruptions", _define_preact(CIFAR10, True), "Kireev2021Effectiveness_RLATAugMixNoJSD"),
    ("corruptions", _define_wide(28, 10), "Standard"),
    ("corruptions", _define_wide(34, 10), "Addepalli2021Towards_WRN34 Addepalli2022Efficient_WRN_34_10"),
    ("corruptions", _define_wide(40, 2, SYMMETRIC), "Hendrycks2020AugMix_WRN"),
    ("corruptions", _define_deepmind_wide(70, 16), "Rebuffi2021Fixing_70_16_cutmix_extra_L2"),
    ("corruptions", _define_deepmind_wide(70, 16), "Rebuffi2021Fixing_70_16_cutmix_extra_Linf"),
]


def _index_models() -> dict[str, dict[ThreatModel, Architecture]]:
    entries: dict[str, dict[ThreatModel, Architecture]] = {}
    for threat_model, architecture, names in _MODELS:
        for name in names.split():
            entries.setdefault(name, {})[threat_model] = architecture
    return entries


ENTRIES = _index_models()
"""For each model name, its architecture under each threat model. The first threat model is the default."""


class Normalization(nn.Module):
    """Standardizes images by the given channel moments, or each image by its own if `moments` is None."""

    has_known_normalization = True
    """Validation does not search for a better one."""
    moments: Tensor | None

    def __init__(self, moments: Tensor | None) -> None:
        super().__init__()
        self.register_buffer("moments", moments)

    @override
    def forward(self, images: Tensor) -> Tensor:
        if self.moments is not None:
            return (images - self.moments[0]) / self.moments[1]
        std, mean = torch.std_mean(images, (1, 2, 3), keepdim=True)
        return (images - mean) / std.clamp(min=1 / math.sqrt(math.prod(images.shape[1:])))


class Classifier(nn.Sequential):
    """A normalization and a network, with the metadata by which a user's dataset is matched to it."""

    class_names = tuple((name,) for name in CIFAR10_DATASET.classes)
    input_size = 32


def get_loader(name: str) -> Callable[..., nn.Module]:
    """robustbench:NAME, a WideResNet or PreActResNet checkpoint in RobustBench's ./models directory.

    Returns:
        The function that loads the model. Its settings have the names of the parameters of RobustBench's `load_model`.

    Raises:
        UsageError: If `name` is not in `ENTRIES`.
    """
    if name not in ENTRIES:
        raise build_unknown_name_error("RobustBench WideResNet or PreActResNet", name, ENTRIES)

    def load_model(threat_model: ThreatModel | None = None, model_dir: str = "models") -> nn.Module:
        architectures = ENTRIES[name]
        threat_model = threat_model or next(iter(architectures))
        check_usage(
            threat_model in architectures, f"threat_model must be {' or '.join(architectures)}, got {threat_model}"
        )
        path = Path(model_dir).expanduser() / "cifar10" / threat_model / f"{name}.pt"
        check_usage(
            path.is_file(),
            f"there is no file {path}. Put the checkpoint from RobustBench's model zoo there, or set model_dir",
        )
        return wrap_user_errors(lambda: _load_checkpoint(path, architectures[threat_model]), f"cannot load {path}")

    return load_model


def _load_checkpoint(path: Path, architecture: Architecture) -> nn.Module:
    checkpoint = read_checkpoint(path.read_bytes())
    check_usage(isinstance(checkpoint, Mapping), f"expected a state dict, got {type(checkpoint).__name__}")
    for key in ("last", "state_dict"):  # RobustBench evaluates `last` where a file also has `best`.
        checkpoint = checkpoint.get(key, checkpoint)
    state_dict = {re.sub(r"^(module\.)?(model\.)?", "", name): value for name, value in checkpoint.items()}
    network = architecture.build()
    # Some checkpoints also hold layers that their forward pass does not call, such as `sub_block1`.
    layer_names = dict(network.named_children())
    network.load_state_dict({name: value for name, value in state_dict.items() if name.split(".")[0] in layer_names})
    moments = None if architecture.moments is None else torch.tensor(architecture.moments).view(2, 3, 1, 1)
    if "mu" in state_dict and "sigma" in state_dict:
        moments = torch.stack([state_dict["mu"], state_dict["sigma"]]).view(2, 3, 1, 1)
    return Classifier(Normalization(moments), network).eval()
