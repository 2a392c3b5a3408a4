"""Adaptive GAN with a user's generator."""

from pathlib import Path

import pytest

GAN_SOURCE = """
import torch
from torch import nn

class G(nn.Module):
    latent = 12
    def __init__(self):
        super().__init__()
        self.embed, self.dense = nn.Embedding(10, 12), nn.Linear(12, 8 * 49)
        self.upsample = nn.Sequential(nn.BatchNorm2d(8), nn.ReLU(), nn.ConvTranspose2d(8, 1, 4, 4))
    def forward(self, noise, labels):
        return self.upsample(self.dense(noise + self.embed(labels)).view(-1, 8, 7, 7)).sigmoid()

class D(nn.Linear):
    def forward(self, images, labels):
        return super().forward(images.flatten(1))

def load():
    torch.manual_seed({seed})
    {body}
"""


def write_gan_module(body, seed=0):
    Path("my gan.py").write_text(GAN_SOURCE.format(body=body, seed=seed))


@pytest.mark.parametrize("recipe", ["strong", "paper"])
@pytest.mark.parametrize("body", ["return G()", "return G(), D(784, 1)", "return G(), D(784, 11)"])
def test_custom_generator_is_adapted_with_or_without_a_discriminator(run, full_data, body, recipe):
    write_gan_module(body)
    settings = f"recipe={recipe},steps=50,batch_size=16,rate=0.02,alpha=100,keeper=0,likeness=0"
    row = run(f"adaptive-gan:generator=my gan.py:load,{settings}", samples=90, target_class=3)
    assert row.success_rate > 80
    assert ("realism=0.0" in row.settings) == (body == "return G()")


def test_changed_weights_invalidate_the_cached_fit(run, full_data, caplog):
    Path("seed").write_text("0")
    write_gan_module("return G()", seed="int(open('seed').read())")
    run_ids = []
    for seed in "001":
        Path("seed").write_text(seed)
        run_ids.append(run("adaptive-gan:generator=my gan.py:load,steps=2").run_id)
    assert run_ids[0] == run_ids[1] != run_ids[2]
    assert caplog.text.count("fitting to") == 2


def test_a_gan_from_bench_train_is_adapted(run, command, full_data):
    path = command("train mnist/dcgan:conditioning=acgan,steps=3,width=4").out.strip()
    assert run(f"adaptive-gan:recipe=paper,generator={path},steps=3").fit_passes == 2 * 3 * 64
    outcome = command("run --dataset cifar10 --attack", f"adaptive-gan:generator={path}")
    assert "must return images of shape (20, 3, 32, 32)" in outcome.err


@pytest.mark.parametrize(
    ("body", "expected_message"),
    [
        ("return 3", "must return a generator"),
        ("return 1 / 0", "could not be built: ZeroDivisionError"),
        ("return nn.Linear(2, 2)", "needs an attribute `latent`"),
        ("G.latent = 5; return G()", "fails on (noise, labels)"),
        ("G.forward = lambda s, z, y: torch.zeros(len(z), 28, 28); return G()", "got (20, 28, 28)"),
        ("G.forward = lambda s, z, y: torch.randn(len(z), 1, 28, 28).tanh(); return G()", "(images + 1) / 2"),
        ("return G(), nn.Linear(2, 2)", "fails on (images, labels)"),
        ("return G(), D(784, 4)", "one real-or-fake logit"),
    ],
)
def test_invalid_custom_gan_is_rejected_with_the_cause(command, body, expected_message):
    write_gan_module(body)
    outcome = command("run --dataset mnist --attack", "adaptive-gan:generator=my gan.py:load")
    assert (outcome.status, outcome.err.count("\n")) == (2, 1)
    assert expected_message in outcome.err
