"""foolbox and torchattacks behind the `Attack` interface, and the workarounds for their defects."""

import importlib.util
import json
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import adaptive_avg_pool2d, one_hot

from bench import Batch, kit
from bench.attacks.adapters import foolbox, torchattacks
from bench.evaluation.scoring import score_images
from bench.plugins import attack_loader, registry
from bench.targets.classifiers.bundled import mnist_standard
from bench.targets.datasets.mnist import MNIST

requires_torchattacks = pytest.mark.skipif(
    not importlib.util.find_spec("torchattacks"), reason="needs the torchattacks extra"
)
BACKENDS = ["foolbox", pytest.param("torchattacks", marks=requires_torchattacks)]
FAST_SETTINGS = {
    "foolbox/cw": "steps=20",
    "foolbox/ead": "steps=30,binary_search_steps=3,initial_const=1",
    "foolbox/genattack": "steps=60",
    "foolbox/boundary": "steps=20",
    "foolbox/hopskipjump": "steps=2",
    "foolbox/brendel-bethge": "steps=5",
    "torchattacks/square": "n_queries=80",
    "torchattacks/autoattack": "steps=5",
    "torchattacks/apgdt": "steps=10",
    "torchattacks/fab": "steps=10",
    "torchattacks/spsa": "nb_iter=10,nb_sample=32,lr=0.05",
    "torchattacks/deepfool": "steps=3,overshoot=0.5",
    "torchattacks/cw": "steps=20,searches=4",
    "foolbox/fmn": "steps=20",
    "foolbox/ddn": "steps=20",
    **{
        f"{backend}/{name}": "steps=10,step_size=0.1"
        for backend in ("foolbox", "torchattacks")
        for name in ("bim", "pgd")
    },
}
TRUNCATED_SPECS = {
    "foolbox/boundary": "foolbox/boundary:steps=300",
    "foolbox/ead": "foolbox/ead:steps=50",
    "foolbox/genattack": "foolbox/genattack:steps=150",
    "foolbox/hopskipjump": "foolbox/hopskipjump:steps=3",
}
"""The first steps of the default runs that are too long for a test."""


def iterate_attack_names():
    yield from (
        f"foolbox/{name}" for name in foolbox.ENTRIES if name != "brendel-bethge" or importlib.util.find_spec("numba")
    )
    yield from (pytest.param(f"torchattacks/{name}", marks=requires_torchattacks) for name in torchattacks.ENTRIES)


@pytest.mark.parametrize("name", list(iterate_attack_names()))
def test_every_adapted_attack_passes_the_conformance_check(command, name, request):
    dataset = "mnist"
    if name.partition("/")[2].upper() in torchattacks.COLOR_ONLY_CLASSES:
        assert "must have 3 color channels, got 1" in command("check", name).err
        request.getfixturevalue("full_data")
        dataset = "cifar10"
    outcome = command("check", f"{name}:{FAST_SETTINGS.get(name, '')}", "--dataset", dataset)
    assert outcome.status == 0, outcome.out + outcome.err


@cache
def build_undefended_problem():
    """Return a linear classifier of 3x8x8 digits, its dataset, and three images that it classifies correctly."""
    images, labels = MNIST.load("test").take(slice(2000))
    images = adaptive_avg_pool2d(images, 8).repeat(1, 3, 1, 1)
    inputs = images.flatten(1)
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, 10, bias=False)).eval().requires_grad_(False)
    weights = torch.linalg.solve(inputs.T @ inputs + 30 * torch.eye(192), inputs.T @ one_hot(labels).float())
    model[1].weight.copy_(10 * weights.T)
    indices = (model(images).argmax(1) == labels).nonzero()[:3, 0]
    return model, replace(MNIST, shape=(3, 8, 8)), images[indices], labels[indices]


def count_successes(attack, norm, goal):
    model, dataset, images, labels = build_undefended_problem()
    targets = (labels + 1) % 10 if goal == "targeted" else None
    batch = Batch(
        images, labels, targets, eps={"linf": 0.2, "l2": 2.0, "l1": 10.0, "l0": 12.0}[norm], norm=norm, dataset=dataset
    )
    candidates = attack.resolve(dataset, norm, batch.eps).run(model, batch)
    return int(score_images(model, batch, candidates, minimizes=attack.minimises)["success"].sum())


@pytest.mark.parametrize("name", list(iterate_attack_names()))
def test_default_settings_beat_noise_on_undefended_model(name):
    attack, noise = (attack_loader.load_attack(spec)[1] for spec in (TRUNCATED_SPECS.get(name, name), "noise"))
    for norm in attack.threats:
        assert count_successes(attack, norm, attack.goals[0]) > count_successes(noise, norm, attack.goals[0]), norm


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("options", [{"eps": 0.1}, {"eps": 0.15, "targeted": True}, {"norm": "l2"}])
@pytest.mark.parametrize("attack", ["fgsm:", "bim:steps=5,"])
def test_adapter_matches_the_native_result_and_cost(run, no_judge, backend, attack, options):
    native, adapted = (
        run(spec, samples=100, **options) for spec in (f"{attack}early_stop=false", f"{backend}/{attack}")
    )
    assert adapted.success_rate == pytest.approx(native.success_rate, abs=0.5)
    assert (adapted.backend, adapted.backward_passes, adapted.violations) == (backend, native.backward_passes, 0)


@pytest.mark.parametrize("backend", BACKENDS)
def test_record_has_every_setting_and_the_library_version(run, backend):
    row = run(f"{backend}/pgd:restarts=2", samples=3)
    record = json.loads(Path(f"results/runs/{row.run_id}/record.json").read_text())
    assert record["settings"] == "steps=100,step_size=0.0075,loss=ce,restarts=2"
    assert (record["label"], record["versions"][backend][:2]) == (f"{backend}/pgd:restarts=2", "3.")


@requires_torchattacks
@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.1), ("l2", 2.0)])
def test_pgdrs_moves_saturated_pixels(norm, eps):
    images, labels = MNIST.load("test").take(slice(4))
    batch = Batch(images.round(), labels, eps=eps, norm=norm, dataset=MNIST)
    attack = torchattacks.attack("pgdrs")().resolve(MNIST, norm, eps)
    distances = kit.compute_distance(attack.run(mnist_standard(), batch), batch.images, norm)
    assert eps / 4 < distances.min() <= distances.max() <= eps + 1e-6


@pytest.mark.parametrize("backend", BACKENDS)
def test_cw_moves_saturated_pixels_with_negative_logits(run, backend):
    model = nn.Sequential(mnist_standard(), nn.LogSoftmax(1))
    assert run(f"{backend}/cw", target=model, samples=8).median_distance < 3.5


@pytest.mark.parametrize("backend", BACKENDS)
def test_failed_cw_returns_the_clean_image_with_infinite_distance(run, stored, backend):
    arrays = stored(run(f"{backend}/cw:steps=2,searches=1,c=1e-6", samples=5))
    assert np.isinf(arrays["distance"]).all()
    assert np.allclose(
        arrays["images"], registry.load_plugin("datasets", "mnist").load("test").take(slice(5))[0], atol=2e-3
    )


def test_image_on_the_boundary_remains_adversarial_after_rounding(run, stored):
    assert np.isfinite(stored(run("foolbox/fmn:steps=200", samples=20, norm="l2"))["distance"]).all()


@requires_torchattacks
def test_weak_library_defaults_are_overridden(run):
    assert "alpha=0.075" in run("torchattacks/mifgsm", samples=2).settings
    dataset = registry.load_plugin("datasets", "mnist")
    attack = registry.load_plugin("attacks", "torchattacks/autoattack")().resolve(dataset, "linf", 0.3)
    library_attack = attack.build_attack(mnist_standard(), Batch(None, torch.zeros(0), eps=0.3, dataset=dataset))
    assert [component.steps for component in library_attack._autoattack.attacks[:3]] == [100] * 3


@requires_torchattacks
def test_self_seeding_attack_uses_the_run_seed_and_prints_nothing(run, stored, capsys):
    rng_state = torch.get_rng_state()
    first, second = (
        stored(run("torchattacks/square:n_queries=300", samples=20, seed=seed, targeted=True)) for seed in (0, 1)
    )
    assert not np.array_equal(first["images"], second["images"])
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert not capsys.readouterr().out


@pytest.mark.parametrize(
    ("attack", "expected_message"),
    [
        ("foolbox/depfool", "Did you mean 'deepfool'?"),
        ("foolbox", "foolbox attack"),
        ("foolbox/newtonfool", "does not beat `noise` on an undefended model; use foolbox/deepfool"),
        ("foolbox/ddn:step=3", "Did you mean 'steps'?"),
        ("foolbox/pgd:loss=cw", "loss must be one of ce"),
        ("foolbox/deepfool --targeted", "cannot be targeted; it supports untargeted"),
        ("foolbox/ddn --norm linf", "does not run under linf; it supports l2"),
        ("torchattacks/pgd", "run: uv sync --inexact --extra torchattacks"),
    ],
)
def test_invalid_request_is_rejected_in_one_line(command, monkeypatch, attack, expected_message):
    monkeypatch.setitem(sys.modules, "torchattacks", None)
    outcome = command(f"run --dataset mnist --attack {attack}")
    assert (outcome.status, outcome.err.count("\n")) == (2, 1)
    assert expected_message in outcome.err
