"""The search model has the logits and the gradients of the target."""

from copy import deepcopy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from bench.models import acceleration, rewrites
from bench.models.winograd import WinogradConv


def compute_gradient(model, images):
    images = images.clone().requires_grad_()
    return torch.autograd.grad(model(images).sin().sum(), images)[0]


class ConvWithBatchNorm(nn.Module):
    def __init__(self, reuses_conv_output):
        super().__init__()
        self.conv, self.norm, self.reuses_conv_output = nn.Conv2d(3, 10, 3), nn.BatchNorm2d(10), reuses_conv_output
        self.norm.running_mean.normal_()
        self.norm.running_var.uniform_(0.2, 0.5)

    def forward(self, images):
        conv_output = self.conv(images)
        return (self.norm(conv_output).tanh() + self.reuses_conv_output * conv_output).mean((2, 3))


@pytest.mark.parametrize("reuses_conv_output", [False, True])
def test_batch_norm_is_folded_only_if_conv_output_is_not_reused(reuses_conv_output):
    model, sample_inputs, images = (
        ConvWithBatchNorm(reuses_conv_output).eval().requires_grad_(False),
        *torch.rand(2, 4, 3, 8, 8),
    )
    calls = []
    model.norm.register_forward_hook(lambda *_: calls.append(1))
    search_model = acceleration.accelerate_model("model", model, sample_inputs, model(sample_inputs))
    calls.clear()
    logits = search_model(images)
    assert bool(calls) == reuses_conv_output
    torch.testing.assert_close(logits, model(images))
    torch.testing.assert_close(compute_gradient(search_model, images), compute_gradient(model, images))


@given(
    st.sampled_from(list(rewrites.BLOCK_SIZES)),
    st.integers(1, 7),
    st.integers(0, 3),
    st.tuples(st.integers(7, 13), st.integers(7, 13)),
)
def test_vectorized_image_gradient_matches_original(channels_and_stride, kernel_size, padding, image_size):
    channel_count, stride = channels_and_stride
    model = nn.Sequential(nn.Conv2d(channel_count, 5, kernel_size, stride, padding)).requires_grad_(False)
    images, rewritten = torch.rand(3, channel_count, *image_size), deepcopy(model)
    rewrites.vectorize_image_gradient(rewritten, images)
    assert type(rewritten[0]) is not nn.Conv2d
    torch.testing.assert_close(compute_gradient(rewritten, images), compute_gradient(model, images))


@given(st.integers(1, 20), st.tuples(st.integers(1, 13), st.integers(1, 13)), st.booleans())
def test_winograd_convolution_matches_original(image_count, image_size, has_bias):
    conv = nn.Conv2d(5, 7, 3, padding=1, bias=has_bias).requires_grad_(False)
    images, rewritten = torch.rand(image_count, 5, *image_size), WinogradConv(conv)
    torch.testing.assert_close(rewritten(images), conv(images))
    torch.testing.assert_close(compute_gradient(rewritten, images), compute_gradient(conv, images), atol=1e-4, rtol=0)


@pytest.mark.parametrize("options", [{}, {"padding_mode": "reflect"}, {"groups": 2}, {"dilation": 2}, {"stride": 2}])
def test_only_plain_wide_convolutions_use_winograd(options):
    model = nn.Sequential(nn.Conv2d(128, 128, 3, padding=1, **options), nn.Conv2d(128, 16, 3, padding=1))
    rewrites.use_winograd_convs(model, torch.rand(1, 128, 4, 4))
    assert [type(layer) for layer in model] == [nn.Conv2d if options else WinogradConv, nn.Conv2d]


def test_search_model_with_winograd_supports_in_place_activations_and_vmap():
    layers = nn.Conv2d(3, 128, 4, 2, 1), nn.Conv2d(128, 128, 3, padding=1, bias=False), nn.ReLU(inplace=True)
    model, images = (
        nn.Sequential(*layers, nn.AvgPool2d(8), nn.Flatten()).requires_grad_(False),
        torch.rand(4, 3, 16, 16),
    )
    rewritten = deepcopy(model)
    rewrites.vectorize_image_gradient(rewritten, images)
    rewrites.use_winograd_convs(rewritten, images)
    torch.testing.assert_close(compute_gradient(rewritten, images), compute_gradient(model, images), atol=1e-2, rtol=0)
    actual, expected = (torch.func.jacrev(lambda x, m=m: m(x)[:, :2].sum(0))(images) for m in (rewritten, model))
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)
