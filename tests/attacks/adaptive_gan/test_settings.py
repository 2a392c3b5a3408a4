"""The resolution of settings."""

import pytest

from bench.attacks.adaptive_gan.attack import AdaptiveGAN
from bench.attacks.adaptive_gan.settings import FitSettings
from bench.core.config import EvaluationConfig
from bench.evaluation import fit_cache, planning
from bench.targets.datasets.cifar10 import CIFAR10
from bench.targets.datasets.mnist import MNIST
from bench.utils.errors import BenchError, UsageError


def resolve_attack(dataset, **settings):
    return AdaptiveGAN(**settings).resolve(dataset, "unrestricted", None)


@pytest.mark.parametrize(
    ("settings", "is_retrained"),
    [
        ({}, True),
        ({"retouch": 0, "steps": 9}, True),
        ({"retouch": 8}, False),
        ({"steps": 0}, False),
        ({"gan": "acgan"}, False),
        ({"start": "scratch"}, False),
        ({"recipe": "paper"}, False),
    ],
)
def test_retraining_defaults_apply_only_to_the_bundled_generator(settings, is_retrained):
    attack = resolve_attack(CIFAR10, **settings)
    assert (attack.semantic > 0, attack.success > 0, attack.shared_fit) == (is_retrained,) * 3


@pytest.mark.parametrize(
    ("attack", "dataset", "expected"),
    [
        ("adaptive-gan:retouch=24", "cifar10", "ab0f8ae157dc16dbdbf3"),
        ("adaptive-gan:retouch=28", "mnist", "c9fdbc67606402f6135b"),
        ("adaptive-gan:recipe=paper,gan=cgan", "mnist", "e4a05275692e9b72b571"),
        ("advgan:network=unet", "cifar10", "3d039460a6ce75e9ec78"),
    ],
)
def test_the_upgrade_steps_find_the_fits_of_release_0_1_0(full_data, attack, dataset, expected):
    (job,) = planning.plan_jobs(EvaluationConfig(attack, dataset, "robust", samples=10))
    assert fit_cache._build_file_name(job) == f"{dataset}-{expected}.safetensors"


@pytest.mark.parametrize(
    "settings", [{"success": 95}, {"diversity": 1.5}, {"semantic": -1}, {"pair_rate": 0}, {"modes": 2, "retouch": 8}]
)
def test_a_value_out_of_range_is_rejected(settings):
    with pytest.raises(UsageError, match=f"{next(iter(settings))} must be"):
        AdaptiveGAN(**settings)


def test_fit_settings_require_a_resolved_attack():
    assert FitSettings.from_settings(resolve_attack(MNIST, steps=7)).steps == 7
    with pytest.raises(BenchError, match="start must be resolved"):
        FitSettings.from_settings(AdaptiveGAN())
