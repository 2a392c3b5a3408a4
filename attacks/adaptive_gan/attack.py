"""Adaptive GAN (Tsai, 2018, arXiv 1806.10496, section 3): a class-conditional GAN learns to attack."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self, cast, override

import torch
from torch import Tensor, nn

from bench import Attack, Batch, Dataset, FitContext
from bench.core.attack import Goal, Threat, sample_other_classes
from bench.kit.caching import NetworkCache
from bench.training import load_trained
from bench.utils import weights

from ..gan import base_networks, loading
from ..gan.canvas import Canvas
from ..gan.color_loss import COLOR_COMPONENT_COUNT
from ..gan.generator import Generator, sample_noise
from ..gan.pretrained import get_auxiliary_classifier_path, get_bundled_path, load_auxiliary_classifier
from ..gan.recipes import GAN
from ..gan.refiner import RefinerUNet
from ..settings import get_resolved
from .fitting import adapt_gan, build_attack_network
from .settings import ADDED_DEFAULTS, FitSettings, Settings

SAMPLING_NOISE_SCALE, SAMPLING_MODE_GAIN = 1.7, 0.55
"""A generator with modes learns to nearly ignore the rest of its noise. Sampling amplifies that noise, and moves each
mode toward its pair's shared embedding, which is better trained."""


@dataclass(frozen=True)
class AdaptiveGAN(Settings, Attack, NetworkCache[str, GAN]):
    """A conditional GAN, trained against the target, that generates adversarial images from noise."""

    family = "generative"
    threats = ("unrestricted",)
    goals = ("targeted", "untargeted")
    version = "2"
    added_settings = tuple(ADDED_DEFAULTS.items())
    check_settings = (("steps", 60), ("base_steps", 60), ("semantic", 0.0), ("realism", 0.0))
    shipped_fits = Path(__file__).with_name("fits")

    @property
    @override
    def learns(self) -> bool:
        return self.steps != 0 or bool(self.base_steps)

    @override
    def resolve(self, dataset: Dataset, threat: Threat, eps: float | None) -> Self:
        if base_steps := base_networks.resolve_base_steps(self.base_steps, dataset):
            resolved = replace(self, base_steps=base_steps)
            return replace(resolved, **resolved.compute_defaults(dataset.name, has_custom_discriminator=False))
        has_custom_discriminator = self.generator is not None and self._load_base_gan(dataset).discriminator is not None
        resolved = replace(self, **self.compute_defaults(dataset.name, has_custom_discriminator))
        if self.generator is not None:
            resolved._network_cache.update(self._network_cache)
            self._network_cache.clear()  # The next run reloads the generator, which may have been edited.
        resolved.assets(dataset)  # Rejects a GAN that is not bundled.
        return resolved

    @override
    def get_fit_goal(self, goal: Goal) -> Goal:
        return "targeted" if self.shared_fit else goal

    @override
    def assets(self, dataset: Dataset) -> Sequence[Path | nn.Module]:
        assets: list[Path | nn.Module] = []
        if self.base_steps:  # The fit contains its base networks.
            return assets
        if self.gan is None:
            assets.append(self._load_base_gan(dataset))
        elif self.start == "pretrained":
            assets.append(loading.get_pretrained_path(dataset, self.gan))
        if self.keeper or self.likeness or self.feature_map or self.gan in (None, "projection"):
            assets.append(get_auxiliary_classifier_path(dataset))
        if self.likeness:
            assets.append(get_bundled_path(dataset, "gan"))
        return assets

    def _load_base_gan(self, dataset: Dataset) -> GAN:
        """Return the cached GAN, as it is before the fit. Callers must copy it before they modify it."""
        if dataset.name not in self._network_cache:
            with torch.random.fork_rng([]):
                if self.generator is not None:
                    gan = loading.load_custom_gan(self.generator, dataset)
                elif self.start == "scratch":
                    gan = loading.build_untrained_gan(dataset, get_resolved("gan", self.gan))
                else:
                    gan = load_trained(loading.get_pretrained_path(dataset, get_resolved("gan", self.gan)))
            self._network_cache[dataset.name] = self._apply_focus(gan.eval().requires_grad_(False))
        return self._network_cache[dataset.name]

    def _apply_focus(self, gan: GAN) -> GAN:
        if self.focus and isinstance(gan.generator, Generator):
            gan.generator.apply_focus(self.focus)
        return gan

    @override
    def fit(self, model: nn.Module, context: FitContext) -> Mapping[str, Tensor]:
        tensors = {}
        if self.base_steps:
            canvas = Canvas(context.dataset)
            model, context = canvas.convert_model(model, context.device), canvas.convert_context(context)
            networks = base_networks.load_or_train_base_networks(self.base_steps, context)
            tensors = networks.get_fit_tensors()
            gan, auxiliary_classifier = self._apply_focus(networks.gan), networks.classifier
        else:
            if self.start == "scratch":  # Not the cached GAN: the seed of this fit must determine the initial weights.
                gan = loading.build_untrained_gan(context.dataset, get_resolved("gan", self.gan))
            else:
                gan = deepcopy(self._load_base_gan(context.dataset))
            auxiliary_classifier = load_auxiliary_classifier(context.dataset)
        if self.steps != 0:
            tensors |= adapt_gan(gan, auxiliary_classifier, FitSettings.from_settings(self), model, context)
        return weights.convert_to_half(tensors)

    @override
    def run(self, model: nn.Module, batch: Batch) -> Tensor:
        return self._generate_images(batch, is_adapted=self.steps != 0)

    @override
    def baseline(self, batch: Batch) -> Tensor | None:
        return None if self.start == "scratch" else self._generate_images(batch, is_adapted=False)

    @torch.no_grad()
    def _generate_images(self, batch: Batch, *, is_adapted: bool) -> Tensor:
        canvas = Canvas(batch.dataset)
        batch = canvas.convert_batch(batch)
        if self.base_steps:
            gan = self._apply_focus(base_networks.restore_base_networks(batch.fitted_state, batch.dataset).gan)
        else:
            gan = self._load_base_gan(batch.dataset)
        generator = gan.generator.to(batch.labels.device)
        noise = sample_noise(generator, batch.labels)
        images = self._apply_fit(generator, noise, batch) if is_adapted else generator(noise, batch.labels)
        return canvas.crop_images(images)

    def _apply_fit(self, generator: nn.Module, noise: Tensor, batch: Batch) -> Tensor:
        settings = FitSettings.from_settings(self)
        if settings.retouch == 0:
            generator = deepcopy(generator)  # The fit overwrites its weights.
        network = build_attack_network(generator, settings, batch.dataset, batch.labels.device)
        network.load_state_dict({name: batch.fitted_state[name] for name in network.state_dict()})
        labels, targets = batch.labels, batch.targets
        if targets is None and self.shared_fit:
            targets = sample_other_classes(labels, len(batch.dataset.classes))
        if isinstance(network, RefinerUNet):
            images, _ = network.translate_images(generator(noise, labels), labels, targets)
            return cast(Tensor, network(images, labels, targets))
        if settings.modes == 1:
            return cast(Tensor, network(noise, labels, targets))
        noise[:, COLOR_COMPONENT_COUNT:-1] *= SAMPLING_NOISE_SCALE  # The other values select the colors and the mode.
        return cast(Tensor, network(noise, labels, targets, SAMPLING_MODE_GAIN))
