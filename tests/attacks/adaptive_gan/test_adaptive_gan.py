"""Adaptive GAN's bundled fits, training modes, layers and figures."""

from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.image import imread
from torch.nn.functional import conv2d, interpolate

from bench import Batch
from bench.attacks.adaptive_gan import figures
from bench.attacks.adaptive_gan.losses import compute_attack_loss
from bench.attacks.gan.conditioning import ModulatedGenerator
from bench.attacks.gan.dcgan import DCGenerator, MinibatchDiscrimination
from bench.attacks.gan.generator import LATENT_SIZE, Generator, UpsampleConv2d
from bench.attacks.gan.refiner import RefinerUNet, clamp_straight_through

CPU = torch.device("cpu")


def test_bundled_mnist_fit_meets_its_thresholds_offline(run, data):
    row = run("adaptive-gan", "mnist", "robust", samples=1000, seed=5)
    base = run("adaptive-gan:steps=0,focus=0", "mnist", "robust", samples=1000, seed=5)
    assert (row.goal, row.threat, row.violations) == ("targeted", "unrestricted", 0)
    assert row.success_rate >= 97
    assert 94 <= row.valid_success_rate == row.judged_success_rate <= row.success_rate
    assert row.near_duplicates < 5
    assert row.coverage >= 0.8 * base.coverage
    assert row.clean_error < row.success_rate
    assert row.forward_passes == 0
    assert row.fit_passes > 0
    untargeted = run("adaptive-gan", "mnist", "robust", samples=1000, seed=5, targeted=False)
    assert untargeted.valid_success_rate >= row.valid_success_rate
    assert not list(data.iterdir())


def test_bundled_cifar10_fit_meets_its_floors_by_dinov2(run, hub_models):
    row = run("adaptive-gan", "cifar10", "robust", samples=1000, seed=5)
    assert (row.judge, row.goal, row.violations, row.forward_passes) == ("dinov2", "targeted", 0, 0)
    assert row.success_rate >= 90
    assert row.valid_success_rate >= 50
    assert row.distinct_valid_rate >= 35
    assert row.coverage >= 70


def test_bundled_cifar10_fit_serves_both_goals_offline(run, data, no_judge):
    targeted, untargeted = (
        run("adaptive-gan", "cifar10", "robust", samples=500, targeted=goal) for goal in (True, False)
    )
    assert untargeted.success_rate >= targeted.success_rate >= 90
    assert not list(data.iterdir())


def test_dinov2_accepts_base_images(run, hub_models):
    base = run("adaptive-gan:steps=0,focus=0", "cifar10", "robust", samples=50, judge="dinov2-ungated")
    assert base.judge_agreement >= 50


@pytest.mark.parametrize(("dataset", "gan"), [("mnist", "sngan,start=scratch"), ("cifar10", "acgan,start=pretrained")])
def test_paper_recipe_is_bundled_and_ranks_below_the_default(run, command, dataset, gan):
    paper = run("adaptive-gan:recipe=paper", dataset, "robust", samples=100)
    assert f"gan={gan}" in paper.settings
    assert "alpha=1.0,beta=0.0,margin=0.0,realism=1.0,keeper=0.0,anchor=0.0,edges=0.0,likeness=0.0" in paper.settings
    assert paper.success_rate > 20
    assert run("adaptive-gan", dataset, "robust", samples=100).valid_success_rate > paper.valid_success_rate
    assert [row["label"] for row in command("leaderboard --format csv").rows] == ["adaptive-gan", paper.label]


def test_bundled_paper_recipe_reaches_the_papers_mnist_rate(run):
    row = run("adaptive-gan:recipe=paper", "mnist", "robust", samples=900, seed=5)
    assert row.ci_low > 64.2
    assert row.valid_success_rate >= 45


def test_every_seed_and_shard_generates_distinct_images(run, stored, no_judge):
    images = [stored(run("adaptive-gan", target="robust", samples=500, seed=seed))["images"] for seed in (0, 1)]
    assert len(np.unique(np.concatenate(images), axis=0)) == 1000


@pytest.mark.parametrize("goal", [{"targeted": True}, {"targeted": False}, {"target_class": 8}])
def test_fit_to_a_new_target_succeeds_and_is_cached(run, full_data, caplog, goal):
    attack = "adaptive-gan:steps=80,keeper=0,likeness=0,anchor=10"
    row = run(attack, samples=100, **goal)
    assert row.fit_passes == 2 * 80 * 32
    assert row.success_rate > row.clean_error + 10
    assert "fitting to standard" in caplog.text
    run(attack, samples=10, **goal)
    assert "using the fit cached" in caplog.text


@pytest.mark.parametrize(
    "settings",
    ["retouch=0", "start=scratch", "start=scratch,gan=acgan", "recipe=paper,beta=1", "recipe=paper,beta=0.5"],
)
def test_each_training_mode_reaches_the_target_class(run, full_data, settings):
    row = run(f"adaptive-gan:{settings},steps=60,batch_size=16,alpha=30,keeper=0", samples=90, target_class=8)
    assert row.success_rate > 30
    assert np.isnan(row.clean_error) == (settings != "retouch=0")


def test_one_cifar10_fit_to_a_new_target_serves_both_goals(run, full_data, hub_models, no_judge, caplog):
    attack = "adaptive-gan:steps=20,batch_size=8,alpha=100,rate=0.02,pair_rate=0.05"
    untargeted = run(attack, "cifar10", samples=180, targeted=False)
    targeted = run(attack, "cifar10", samples=180)
    assert caplog.text.count("fitting to") == 1
    assert untargeted.success_rate > untargeted.clean_error + 10
    assert untargeted.success_rate > targeted.success_rate > 15


def test_a_cifar10_refiner_fits_a_new_target(run, full_data, hub_models, no_judge):
    row = run("adaptive-gan:retouch=24,steps=25,batch_size=8,alpha=10", "cifar10", samples=100, targeted=False)
    assert row.success_rate > row.clean_error + 10


@pytest.mark.parametrize("beta", [0, 0.25, 1])
@pytest.mark.parametrize("targets", [torch.tensor([1, 1]), None])
def test_beta_weights_the_adversarial_images(targets, beta):
    logits = torch.tensor([[0.0, 2.0, 1.0], [2.0, 1.0, 0.0]])
    batch, cross_entropy = Batch(None, torch.tensor([0, 0]), targets), -logits.log_softmax(1)[:, 1]
    assert compute_attack_loss(logits, batch, beta, margin=0) == pytest.approx(
        (beta * cross_entropy[0] + cross_entropy[1]) / 2
    )
    assert compute_attack_loss(logits, batch, beta, margin=3) == pytest.approx(cross_entropy.mean())


@pytest.mark.parametrize("base", [Generator((3, 32, 32), 10, "16 8x 8x"), DCGenerator((3, 32, 32), 10, 4)])
def test_retraining_starts_from_exactly_the_base_generator(base):
    noise, sources = torch.randn(10, LATENT_SIZE), torch.arange(10)
    images = base.eval()(noise, sources)
    assert torch.equal(ModulatedGenerator(base, 10, CPU)(noise, sources, sources.flip(0)), images)
    torch.testing.assert_close(RefinerUNet((3, 32, 32), 10, 4)(images, sources, sources.flip(0)), images)


def test_a_refiner_translates_each_class_pair_within_its_bound():
    refiner, images = RefinerUNet((1, 12, 12), 3, 2, max_shift=2).requires_grad_(False), torch.rand(2, 1, 12, 12)
    refiner.shifts.weight[1] = torch.tensor([0, 99.0])
    translated, squared_shift = refiner.translate_images(images, torch.tensor([0, 0]), torch.tensor([1, 2]))
    torch.testing.assert_close(translated[0, :, :, :-2], images[0, :, :, 2:])
    torch.testing.assert_close(translated[1], images[1])
    assert squared_shift == 1


def test_the_margin_loss_is_0_above_the_margin():
    batch = Batch(None, torch.tensor([0, 0]), torch.tensor([1, 1]))
    assert compute_attack_loss(torch.tensor([[0.0, 3.0], [2.0, 0.0]]), batch, beta=0, margin=1, loss="cw") == 1.5


def test_the_noise_selects_each_mode_equally_often_unless_their_gain_is_0():
    base = Generator((3, 32, 32), 10, "4 4x").eval()
    network = ModulatedGenerator(base, 10, CPU, mode_count=4).requires_grad_(False)
    base.seed.weight.zero_()
    network.modes[-1].weight.normal_()
    network.steers[-1].spread.fill_(1)
    noise, sources = torch.randn(400, LATENT_SIZE), torch.zeros(400, dtype=torch.long)
    noise[:2, -1] = torch.tensor([-9, 9])
    _, counts = network(noise, sources, sources + 1)[:, 0, 0, 0].round(decimals=4).unique(return_counts=True)
    assert counts.tolist() == pytest.approx([100] * 4, abs=25)
    assert torch.equal(network(noise, sources, sources + 1, 0), base(noise, sources))


@given(st.integers(1, 5), st.integers(1, 5), st.integers(1, 6))
def test_upsample_conv_equals_nearest_upsampling_and_convolution(in_channels, out_channels, side):
    layer, features = (
        UpsampleConv2d(in_channels, out_channels, 3, 1, 1, bias=False),
        torch.randn(2, in_channels, side, side),
    )
    torch.testing.assert_close(layer(features), conv2d(interpolate(features, scale_factor=2), layer.weight, padding=1))


@pytest.mark.parametrize(("upstream_gradient", "expected"), [(1, [0, 1, 1]), (-1, [-1, -1, 0])])
def test_clamp_passes_only_gradients_toward_the_range(upstream_gradient, expected):
    pixels = torch.tensor([-0.5, 0.5, 1.5], requires_grad=True)
    clamped = clamp_straight_through(pixels * 1)
    (clamped * upstream_gradient).sum().backward()
    assert (clamped.tolist(), pixels.grad.tolist()) == ([0, 0.5, 1], expected)


def test_minibatch_discrimination_detects_a_collapsed_batch():
    layer, diverse_features = MinibatchDiscrimination(16).requires_grad_(False), torch.randn(8, 16) * 5
    assert layer(diverse_features[[0] * 8])[:, 16:].mean() == pytest.approx(7)
    assert layer(diverse_features)[:, 16:].mean() < 0.1


@pytest.mark.parametrize(
    ("number", "settings"), [(3, "steps=5"), (3, "steps=5,gan=sngan,start=scratch"), (4, ""), (5, "gan=acgan,steps=5")]
)
def test_each_figure_is_saved(full_data, number, settings):
    figures.save_figure(number, settings=settings, samples=100)
    assert imread(f"results/figure-{number}.png").std() > 0.05


def test_figure_command_rejects_an_invalid_setting(start_script):
    code = "import runpy; runpy.run_module('bench.attacks.adaptive_gan.figures', run_name='__main__')"
    outcome = start_script(code, ["figures", "4", "--settings", "alpha=much"]).wait()
    assert (outcome.status, outcome.err.count("\n")) == (2, 1)
    assert "alpha must be a number" in outcome.err
    assert not list(Path().glob("results/*"))
