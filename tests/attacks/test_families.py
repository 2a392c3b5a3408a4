"""The success rates and reported costs of the black-box and generative attacks."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import bench
from bench.attacks.advgan.networks import GradientGenerator
from bench.attacks.pgd import PGD
from bench.attacks.transfer import Transfer
from bench.targets.datasets.cifar10 import CIFAR10


def test_square_outperforms_noise_without_gradients(run):
    square, noise = run("square:queries=300"), run("noise")
    assert (square.access, square.backward_passes, noise.forward_passes) == ("scores", 0, 0)
    assert square.forward_passes <= 300 * 40
    assert square.success_rate > noise.success_rate + 50


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.2), ("l2", 1.5)])
def test_noise_distance_is_close_to_eps_and_within_it(run, stored, norm, eps):
    distance = stored(run("noise", norm=norm, eps=eps))["distance"]
    assert eps / 2 < distance.min() <= distance.max() <= eps + 1e-5


def test_hopskipjump_is_within_twice_the_cw_distance_with_decision_access(run, full_data):
    hopskipjump, cw = (run(attack, samples=10) for attack in ("hopskipjump:queries=2000", "cw"))
    assert (hopskipjump.access, hopskipjump.backward_passes) == ("decisions", 0)
    assert hopskipjump.forward_passes <= 2000 * 10
    assert 0.9 * cw.median_distance < hopskipjump.median_distance < 2 * cw.median_distance


def test_lbfgs_reaches_its_targets_at_twice_the_default_eps(run):
    row = run("lbfgs", eps=4, samples=20)
    assert (row.goal, row.threat) == ("targeted", "l2")
    assert row.success_rate >= 95


def test_advgan_succeeds_without_queries_after_its_fit(run, full_data):
    row = run("advgan:steps=120,width=16", samples=100)
    assert (row.violations, row.forward_passes, row.fit_passes) == (0, 0, 2 * 120 * 64)
    assert row.success_rate > 90


def test_bundled_cifar10_advgan_is_within_3_points_of_fgsm(run, full_data, no_judge):
    advgan, fgsm = (run(attack, "cifar10", "robust", samples=1000) for attack in ("advgan", "fgsm"))
    assert advgan.success_rate >= fgsm.success_rate - 3
    assert (advgan.forward_passes, advgan.violations) == (0, 0)
    assert not list(full_data.glob("fits/*"))


@given(st.integers(2, 19), st.integers(2, 19))
def test_advgan_decoder_is_the_gradient_of_its_encoder(height, width):
    generator = GradientGenerator(replace(CIFAR10, shape=(3, height, width)), 2)
    images, labels = torch.rand(2, 3, height, width, requires_grad=True), torch.tensor([0, 1])
    class_weights = torch.randn(2, 10)
    logits, gradient = generator(bench.Batch(images, labels), class_weights)
    (expected,) = torch.autograd.grad(logits, images, class_weights)
    torch.testing.assert_close(gradient / gradient.norm(), expected / expected.norm())


def test_bundled_advgan_outperforms_fgsm_on_the_robust_target(run, data, no_judge):
    advgan, fgsm = (run(attack, target="robust", samples=2000) for attack in ("advgan", "fgsm"))
    assert advgan.success_rate > fgsm.success_rate
    assert not list(data.glob("fits/*"))


def test_transfer_returns_the_images_of_the_inner_attack_on_the_source(run, stored):
    direct = run("pgd:steps=5,loss=cw,early_stop=false")
    from_spec = run("transfer:source=standard,inner=[pgd:steps=5,loss=cw]", target="robust")
    from_instance = run(Transfer(PGD(steps=5, loss="cw", early_stop=False)), target="robust")
    assert np.array_equal(stored(from_spec)["images"], stored(direct)["images"])
    assert from_spec.run_id == from_instance.run_id
    assert (from_spec.access, from_spec.forward_passes) == ("none", 0)
    assert from_spec.success_rate < direct.success_rate


def test_transfer_from_the_target_itself_has_a_warning(run):
    assert "white-box rate" in run("transfer:inner=fgsm").warning


def test_transfer_reuses_the_bundled_fit_of_its_inner_attack(run):
    row = run("transfer:source=robust,inner=adaptive-gan")
    assert (row.threat, row.goal, row.fit_passes) == ("unrestricted", "targeted", 0)
    assert row.judge_agreement > 70


def test_substitute_is_trained_only_on_queried_decisions(run, full_data):
    row = run("substitute:queries=2000,seeds=1000,inner=pgd:steps=10", samples=100)
    assert (row.access, row.fit_passes, row.forward_passes) == ("decisions", 2000, 0)
    assert row.success_rate > run("noise", samples=100).success_rate + 30


def test_substitute_accepts_adaptive_gan_as_its_inner_attack(run, full_data):
    row = run("substitute:queries=200,seeds=100,epochs=1,inner=[adaptive-gan:steps=3,retouch=4]")
    assert (row.threat, row.fit_passes, row.violations) == ("unrestricted", 200, 0)


def test_latent_search_restarts_reach_the_valid_success_floor_on_mnist(run):
    assert run("latent-search", target="robust", samples=90, seed=2).valid_success_rate >= 60


def test_latent_search_shares_the_adaptive_gan_baseline_and_reports_its_cost(run):
    search, gan = (run(attack, target="robust") for attack in ("latent-search:steps=20,restarts=2", "adaptive-gan"))
    assert (search.clean_error, search.judge_hash) == (gan.clean_error, gan.judge_hash)
    valid_count = search.valid_success_rate * 40 / 100
    assert valid_count >= 3
    assert search.passes_per_valid == pytest.approx(
        (search.forward_passes + search.backward_passes) / valid_count, abs=0.1
    )
