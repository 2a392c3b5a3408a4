import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bench import Batch, kit

norms = st.sampled_from(["linf", "l2"])


@given(norms, st.floats(0, 0.9), st.integers(0, 999))
def test_projections_and_random_starts_satisfy_the_threat_model(norm, eps, seed):
    torch.manual_seed(seed)
    batch = Batch(torch.rand(5, 3, 4, 4).round(decimals=1), torch.zeros(5), eps=eps, norm=norm)
    for images in (kit.project(torch.randn(5, 3, 4, 4), batch), kit.sample_random_start(batch)):
        assert 0 <= images.min() <= images.max() <= 1
        assert kit.compute_distance(images, batch.images, norm).max() <= eps + 1e-6
        assert torch.allclose(kit.project(images, batch), images, atol=1e-6)


@given(norms, st.integers(-30, 10))
def test_step_direction_has_unit_norm_at_any_gradient_scale(norm, exponent):
    gradient = torch.linspace(-1, 2, 32).view(2, 1, 4, 4) * 10.0**exponent
    gradient[1] = 0
    step = kit.compute_step_direction(gradient, norm)
    assert kit.compute_distance(step, torch.zeros_like(step), norm).tolist() == pytest.approx([1, 0])


@given(st.sampled_from(["ce", "cw"]), st.booleans(), st.floats(-100, 100))
def test_losses_ignore_a_shift_of_all_logits(loss, targeted, shift):
    logits = torch.linspace(-3, 3, 40).view(4, 10)
    batch = Batch(None, torch.tensor([0, 3, 9, 8]), torch.tensor([9, 2, 1, 0]) if targeted else None)
    assert torch.allclose(
        kit.compute_attack_loss(logits + shift, batch, loss), kit.compute_attack_loss(logits, batch, loss), atol=1e-4
    )
