"""adv-lib's attacks, and foolbox's under l1 and l0, on a small linear model."""

import importlib.util
import sys
from dataclasses import replace

import pytest
import torch
from torch import nn

from bench import Batch
from bench.attacks.adapters import adv_lib
from bench.evaluation.scoring import score_images
from bench.plugins.attack_loader import load_attack
from bench.plugins.suites import load_suite
from bench.targets.datasets.mnist import MNIST

requires_adv_lib = pytest.mark.skipif(not importlib.util.find_spec("adv_lib"), reason="needs the adv-lib extra")
DATASET = replace(MNIST, shape=(3, 4, 4))
EPS = {"linf": 0.4, "l2": 2.0, "l1": 10.0, "l0": 12.0}
FAST_SETTINGS = {
    "alma": "num_steps=100",
    "apgd": "n_iter=10",
    "apgd-t": "n_iter=10",
    "apgd-minimal": "n_iter=10,binary_search_steps=4",
    "fab": "n_iter=10",
    "pdgd": "num_steps=100",
    "pdpgd": "num_steps=100,primal_lr=0.5,dual_lr=0.5",
    "sigma-zero": "num_steps=100",
}


@requires_adv_lib
@pytest.mark.parametrize("name", adv_lib.ENTRIES)
def test_attack_succeeds_under_every_declared_norm_and_goal(name):
    model = nn.Sequential(nn.Flatten(), nn.Linear(48, 10)).eval().requires_grad_(False)
    model[1].weight.normal_()
    images = torch.rand(4, *DATASET.shape)
    labels = model(images).argmax(1)
    _, attack = load_attack(f"adv-lib/{name}:{FAST_SETTINGS.get(name, '')}")
    for norm in attack.threats:
        for goal in attack.goals:
            targets = (labels + 1) % 10 if goal == "targeted" else None
            batch = Batch(images, labels, targets, EPS[norm], norm, dataset=DATASET)
            candidates = attack.resolve(DATASET, norm, batch.eps).run(model, batch)
            scores = score_images(model, batch, candidates, minimizes=attack.minimises)
            assert not scores["violation"].any(), (norm, goal)
            assert scores["success"].any(), (norm, goal)


@requires_adv_lib
def test_greek_settings_are_spelled_out_and_passes_are_counted(run):
    row = run("adv-lib/fmn:steps=5,alpha_init=2", samples=3, norm="l1")
    assert (row.backend, row.backward_passes) == ("adv-lib", 15)
    attack = load_attack("adv-lib/fmn:alpha_init=2")[1].resolve(MNIST, "l1", 1)
    arguments = attack.build_attack(None, Batch(None, torch.zeros(0), eps=1, norm="l1")).keywords
    assert (arguments["\N{GREEK SMALL LETTER ALPHA}_init"], arguments["norm"]) == (2, 1)


@requires_adv_lib
def test_every_row_of_the_suite_resolves():
    for entry in load_suite("min-norm").get_entries("mnist"):
        attack = load_attack(entry.attack)[1].resolve(MNIST, entry.norm, MNIST.eps[entry.norm])
        assert attack.minimises
        assert entry.norm in attack.threats


def test_missing_library_names_the_extra(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "adv_lib.attacks", None)
    outcome = command("run --attack adv-lib/ddn --dataset mnist --samples 2")
    assert outcome.status == 2
    assert "--extra adv-lib" in outcome.err


def test_foolbox_l0_fmn_survives_a_failure_on_every_pixel():
    model = nn.Sequential(nn.Flatten(), nn.Linear(48, 2)).eval().requires_grad_(False)
    model[1].bias[0] = 100
    batch = Batch(torch.rand(2, *DATASET.shape), torch.zeros(2, dtype=torch.long), eps=1, norm="l0", dataset=DATASET)
    attack = load_attack("foolbox/fmn:steps=60")[1].resolve(DATASET, "l0", 1)
    assert torch.equal(attack.run(model, batch), batch.images)
