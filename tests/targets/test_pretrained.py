"""The two timm networks compute the features that the bundled weights were trained on."""

import subprocess
import sys

import timm
import torch

from bench.attacks.adaptive_gan.semantic_loss import ConvNeXtEncoder
from bench.attacks.gan.features import RESNET18, STAGE_WIDTHS, ResNet
from bench.plugins import registry
from bench.targets.judges.dinov2 import Backbone
from bench.training.convnet import ImageNetNormalization
from bench.utils.hashing import hash_module


def test_folded_resnet_matches_the_unmodified_one(hub_models):
    reference = timm.create_model("resnet18").eval()
    reference.load_state_dict(RESNET18.load_tensors())
    images, network = torch.rand(2, 3, 64, 64), ResNet(64)
    expected = reference.forward_intermediates(ImageNetNormalization()(images), intermediates_only=True)
    actual = network(images)
    torch.testing.assert_close(actual, expected[1:4], rtol=1e-4, atol=1e-4)
    assert tuple(features.shape[1] for features in actual) == STAGE_WIDTHS
    assert all(features.is_contiguous(memory_format=torch.channels_last) for features in actual)
    assert not any(isinstance(layer, torch.nn.BatchNorm2d) for layer in network.modules())
    assert not any(parameter.requires_grad for parameter in network.parameters())


def test_building_the_networks_keeps_the_random_state(hub_models):
    state = torch.get_rng_state()
    ResNet(64)
    ConvNeXtEncoder()
    Backbone()
    assert torch.equal(torch.get_rng_state(), state)


def test_dinov2_judge_hash_ignores_timm_and_follows_the_calibration(hub_models):
    judge = registry.load_plugin("judges", "dinov2", "cifar10")()
    expected = hash_module(judge)
    judge.backbone.network = timm.layers.Mlp(2)
    assert hash_module(judge) == expected
    judge.calibration.gate.zero_()
    assert hash_module(judge) != expected


def test_timm_is_not_imported_until_a_network_is_built():
    imports = "import sys, bench.attacks.gan.discriminator, bench.targets.judges.networks"
    code = f"{imports}; assert not {{'timm', 'huggingface_hub'}} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
