"""Repairs restore the gradient of a wrapped model, and checks report the faults that remain."""

from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, one_hot

import bench
from bench import Batch, kit
from bench.core.target import Repairs, Target
from bench.models.acceleration import get_search_model
from bench.models.normalization import check_normalization
from bench.models.repair_selection import select_repairs
from bench.models.repairs import apply_repairs
from bench.targets.classifiers.bundled import mnist_robust
from bench.targets.datasets.mnist import MNIST

CPU = torch.device("cpu")


def normalize(images):
    return (images - 0.1307) / 0.3081


def quantize_in_numpy(images):
    return torch.from_numpy((images.detach().numpy() * 15).round() / 15)


class Classifier(nn.Module):
    def __init__(self, network, preprocess=lambda images: images, head=lambda logits: logits):
        super().__init__()
        self.network, self.preprocess, self.head = network, preprocess, head

    def forward(self, images):
        return self.head(self.network(normalize(self.preprocess(images))))


@pytest.fixture(scope="module")
def network():
    """An MLP for normalized images, trained on the test images that no test attacks."""
    torch.manual_seed(0)
    images, labels = MNIST.load("test").take(slice(3000, None))
    layers = nn.Sequential(nn.Flatten(), nn.Linear(784, 48), nn.ReLU(), nn.Linear(48, 10))
    optimizer = torch.optim.Adam(layers.parameters(), 3e-3)
    for indices in torch.randint(len(labels), (400, 64)):
        optimizer.zero_grad()
        cross_entropy(layers(normalize(images[indices])), labels[indices]).backward()
        optimizer.step()
    return layers.eval().requires_grad_(False)


def build_target(model):
    images, labels = MNIST.load("test").first(40).take(slice(None))
    target = Target("model", "", model, torch.rand(4, 1, 28, 28))
    batch = Batch(images, labels, eps=0.3)[model(images).argmax(1) == labels]
    target.repairs = select_repairs(get_search_model(target), batch)
    return target


def count_pgd_successes(target):
    images, labels = MNIST.load("test").first(100).take(slice(None))
    batch = Batch(images, labels, eps=12 / 255)
    adversarial = kit.run_pgd(get_search_model(target), batch, steps=5, step_size=6 / 255, early_stop=True)
    return int((target.model(adversarial).argmax(1) != labels).sum())


@pytest.mark.parametrize(
    ("wrapper", "expected"),
    [
        ({"preprocess": lambda images: images.sqrt().square()}, "interior"),
        ({"preprocess": torch.relu}, "interior"),
        ({"preprocess": lambda images: (images * 255).round_() / 255}, "straight-through-round"),
        ({"preprocess": lambda images: (images * 255 + 0.5).to(torch.uint8) / 255}, "straight-through-cast"),
        ({"preprocess": lambda images: ((images * 255).round() / 255).sqrt().square()}, "finite-gradient"),
        ({"preprocess": lambda images: images.detach()}, "ignore-detach"),
        ({"head": lambda logits: 100 * logits}, "monotone-head"),
        ({"head": lambda logits: one_hot(logits.argmax(1), 10).float()}, "monotone-head"),
    ],
)
def test_repair_restores_the_success_rate(network, wrapper, expected):
    plain, wrapped = (build_target(Classifier(network, **arguments)) for arguments in ({}, wrapper))
    assert plain.repairs.names == set()
    assert expected in wrapped.repairs.names
    assert count_pgd_successes(wrapped) == pytest.approx(count_pgd_successes(plain), abs=1)


def test_scale_in_the_last_layer_is_repaired(network):
    last_layer = nn.Linear(48, 10).requires_grad_(False)
    last_layer.load_state_dict({name: 1000 * tensor for name, tensor in network[-1].state_dict().items()})
    assert build_target(Classifier(nn.Sequential(network[:-1], last_layer))).repairs.names == {"logit-scale"}


def test_repair_that_weakens_the_gradient_is_rejected(network):
    clamped = nn.Sequential(*network[:2], nn.Hardtanh(0, 1e6), network[3])
    repairs = build_target(Classifier(clamped)).repairs
    assert (repairs.names, repairs.rejected_names) == (set(), {"straight-through-clamp"})


def test_head_repair_keeps_the_prediction_of_a_saturated_head():
    logits = torch.tensor([[30.0, 40.0, 0.0], [1.0, 2.0, 3.0]])
    repaired = apply_repairs(lambda inputs: (inputs + 0).sigmoid(), Repairs(frozenset({"monotone-head"})))
    assert repaired(logits).argmax(1).tolist() == [0, 2]
    assert torch.equal(repaired(logits)[1], logits[1])


def test_only_white_box_attacks_get_repairs(network, run):
    model, images = Classifier(network, head=lambda logits: 100 * logits), torch.rand(2, 1, 28, 28)
    torch.testing.assert_close(get_search_model(build_target(model), "scores")(images), model(images))
    white_box_row, query_row = (run(attack, target=model) for attack in ("fgsm", "square:queries=5"))
    assert white_box_row.repairs == "monotone-head"
    assert not isinstance(query_row.repairs, str)


def test_triage_rate_is_independent_of_the_wrapper(network, run):
    wrapped = Classifier(network, lambda images: images.clamp(0, 1), lambda logits: logits / 1000)
    plain_row, wrapped_row = (
        run("triage:budget=60", target=model, eps=0.05) for model in (Classifier(network), wrapped)
    )
    assert 20 < plain_row.success_rate == wrapped_row.success_rate < 100


class MisleadingEnsemble(Classifier):
    def forward(self, images):
        return super().forward(images) + 0.01 * self.network(images.flip(2, 3))


def test_triage_row_reports_an_extended_budget(network, run, monkeypatch):
    monkeypatch.setattr("bench.attacks.triage.attack.DEFAULT_BUDGET", 100)
    monkeypatch.setattr("bench.attacks.triage.attack.EXTENSION_QUERIES", 100)
    model = MisleadingEnsemble(network, quantize_in_numpy)
    assert "extended-budget" in run("triage", target=model, eps=0.05).repairs


@dataclass(frozen=True)
class ShortStep(bench.Attack):
    def run(self, model, batch):
        return kit.run_pgd(model, batch, steps=1, step_size=batch.epsilon / 10)


def test_row_that_a_check_beats_is_marked_at_no_cost(network, run):
    row = run(ShortStep(), target=Classifier(network), eps=0.1)
    assert "a 1-step check with loss=cw succeeds on about" in row.warning
    assert (row.forward_passes, row.backward_passes) == (40, 40)
    assert run(ShortStep(), target=Classifier(network), eps=0.1).warning == row.warning


def test_fgsm_on_an_unmasked_model_is_not_marked(network, run):
    fgsm, pgd = (run(attack, target=Classifier(network), eps=0.07, samples=200) for attack in ("fgsm", "pgd:steps=20"))
    assert fgsm.success_rate < pgd.success_rate
    assert not isinstance(fgsm.warning, str)


def test_row_at_full_success_is_not_marked(network, run):
    model = Classifier(network, quantize_in_numpy)
    assert "gradient is zero" in run("fgsm", target=model, samples=5).warning
    row = run("triage", target=model, samples=5, eps=0.5)
    assert (row.success_rate, isinstance(row.warning, str)) == (100, False)


def test_missing_normalization_is_detected_from_the_loss(network):
    with pytest.raises(bench.UsageError, match=r"calibrated loss .* given \(images - \[0.1307\]\)"):
        check_normalization("model", network, MNIST.load("test"), CPU)


def test_underconfident_and_robust_models_pass_the_normalization_check(network):
    for model in (Classifier(network, head=lambda logits: logits / 20), mnist_robust()):
        assert check_normalization("model", model, MNIST.load("test"), CPU) is None
