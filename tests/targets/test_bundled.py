"""The bundled weights match their model cards and the docs."""

from pathlib import Path

import pytest
import torch

from bench import kit
from bench.plugins import registry, specs
from bench.training import load_trained
from bench.utils import weights

ROOT = Path(__file__).parents[2]
FILES = sorted([*ROOT.glob("targets/weights/*.safetensors"), *ROOT.glob("attacks/*/weights/*.safetensors")])
UNBUNDLED_RECIPES = ("mnist/dcgan",)


def load_test_images(dataset, count=None):
    return registry.load_plugin("datasets", dataset).load("test").take(slice(count))


def test_bundled_weights_are_half_precision_and_within_the_size_limit():
    paths = [*FILES, *ROOT.glob("attacks/*/fits/*.safetensors")]
    assert sum(path.stat().st_size for path in paths) <= 60e6
    assert not any(t.dtype == torch.float32 for path in paths for t in weights.read_tensors(path).values())


@pytest.mark.parametrize(
    "name", [name for name in registry.list_entry_points("recipes") if name not in UNBUNDLED_RECIPES]
)
def test_each_recipe_has_bundled_weights_with_a_matching_card(name, full_data):
    (path,) = [path for path in FILES if weights.read_card(path)["recipe"] == name]
    card = weights.read_card(path)
    recipe = registry.load_plugin("recipes", name)
    assert card["settings"].items() <= specs.get_settings(recipe).items()
    assert specs.get_changed_settings(recipe).keys() <= card["settings"].keys()  # A newer setting is at its default.
    if "test_accuracy" in card["figures"] and "/judge-" not in name:  # test_judges.py measures the panels' members.
        images, labels = load_test_images(card["dataset"])
        network = load_trained(path).to(memory_format=torch.channels_last)
        accuracy = 100 * (kit.predict_in_chunks(network, images).argmax(1) == labels).float().mean().item()
        assert accuracy == pytest.approx(card["figures"]["test_accuracy"], abs=0.03)


@pytest.mark.parametrize(
    ("name", "min_accuracy"),
    [("mnist-robust", 98.3), ("mnist-standard", 99), ("cifar10-robust", 68), ("cifar10-standard", 85)],
)
def test_clean_accuracy(name, min_accuracy):
    accuracy = weights.read_card(ROOT / f"targets/weights/{name}.json")["figures"]["test_accuracy"]
    assert accuracy >= min_accuracy
    assert registry.read_summary(registry.list_entry_points("targets")[name.replace("-", "/")]).startswith(
        f"{accuracy:.2f}% clean"
    )


@pytest.mark.parametrize(("dataset", "min_accuracy"), [("mnist", 90), ("cifar10", 36)])
def test_only_the_robust_target_keeps_its_accuracy_under_pgd(run, full_data, no_judge, dataset, min_accuracy):
    assert 100 - run("pgd", dataset, "robust", samples=200).success_rate >= min_accuracy
    assert run("pgd", dataset, "standard", samples=50).success_rate >= 98
