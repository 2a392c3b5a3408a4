"""Unrestricted adversarial examples by a search in a generator's latent space (Song et al., 2018, arXiv 1805.07894)."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, cast, override

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from bench import Attack, Batch, Dataset, FitContext, kit
from bench.core.attack import Threat
from bench.kit.caching import NetworkCache
from bench.training import load_trained
from bench.utils import weights
from bench.utils.errors import check_range

from .gan import base_networks, loading
from .gan.canvas import Canvas
from .gan.defaults import DEFAULT_BASE_GANS, TRAINED_BASE_GAN
from .gan.generator import Generator, sample_noise
from .gan.pretrained import get_auxiliary_classifier_path
from .settings import get_resolved, limit_passes

ROUNDING_MARGIN = 0.1
"""An image with this logit margin remains adversarial after rounding to 8 bits."""
HINGE_MARGIN = 5 * ROUNDING_MARGIN
"""The logit margin at which the attack loss reaches 0."""
DEFAULTS: dict[str, dict[str, Any]] = {
    "mnist": {"steps": 50, "restarts": 6, "rate": 0.25, "temperature": 2.0, "confidence": 0.99},
    "cifar10": {"steps": 100, "restarts": 1, "rate": 0.15, "temperature": 1.0, "confidence": 0.0},
}
TRAINED_BASE_DEFAULTS: dict[str, Any] = DEFAULTS["mnist"] | {"confidence": 0.9, "focus": TRAINED_BASE_GAN.focus}


@dataclass(frozen=True)
class LatentSearch(Attack, NetworkCache[str, tuple[nn.Module, nn.Sequential]]):
    """Searches a generator's latent space, image by image, for an adversarial example.

    Adaptive GAN's auxiliary classifier replaces the paper's in preserving the source class.

    Attributes:
        steps: The maximum number of Adam steps from one latent vector.
        restarts: The maximum number of random latent vectors per image.
        rate: Adam's learning rate.
        keeper: The weight of the auxiliary classifier's cross-entropy.
        temperature: The divisor of the logits in that cross-entropy.
        confidence: That classifier's probability of the source class at which an adversarial image is finished.
        drift: The weight of the mean squared distance from the initial noise.
        focus: As in Adaptive GAN, with the default of its base generator.
        base_steps: As in Adaptive GAN, with which it shares the base networks.
    """

    family = "generative"
    threats = ("unrestricted",)
    goals = ("targeted", "untargeted")
    check_settings = (("base_steps", 60),)

    steps: int | None = None
    rate: float | None = None
    keeper: float = 10.0
    drift: float = 1.0
    focus: float | None = None
    restarts: int | None = None
    temperature: float | None = None
    confidence: float | None = None
    base_steps: int | None = None

    def __post_init__(self) -> None:
        check_range("steps", self.steps, at_least=1)
        check_range("rate", self.rate, above=0)
        check_range("restarts", self.restarts, at_least=1)
        check_range("temperature", self.temperature, above=0)
        check_range("confidence", self.confidence, at_least=0, at_most=1)
        check_range("keeper", self.keeper, at_least=0)
        check_range("drift", self.drift, at_least=0)
        check_range("focus", self.focus, at_least=0)
        check_range("base_steps", self.base_steps, at_least=0)

    @property
    @override
    def learns(self) -> bool:
        return bool(self.base_steps)

    @override
    def resolve(self, dataset: Dataset, threat: Threat, eps: float | None) -> Self:
        base_steps = base_networks.resolve_base_steps(self.base_steps, dataset)
        defaults = TRAINED_BASE_DEFAULTS
        if base_steps == 0:
            defaults = DEFAULTS[dataset.name] | {"focus": DEFAULT_BASE_GANS[dataset.name].focus}
        omitted = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        return replace(self, base_steps=base_steps, **omitted)

    @override
    def assets(self, dataset: Dataset) -> Sequence[Path]:
        if self.base_steps:  # The fit contains the networks.
            return []
        gan_path = loading.get_pretrained_path(dataset, DEFAULT_BASE_GANS[dataset.name].gan)
        return [gan_path, get_auxiliary_classifier_path(dataset)]

    @override
    def fit(self, model: nn.Module, context: FitContext) -> Mapping[str, Tensor]:
        context = Canvas(context.dataset).convert_context(context)
        networks = base_networks.load_or_train_base_networks(get_resolved("base_steps", self.base_steps), context)
        return weights.convert_to_half(networks.get_fit_tensors())

    def _load_networks(self, batch: Batch) -> tuple[nn.Module, nn.Module]:
        """Return the generator and the auxiliary classifier, on the device of `batch`."""
        if self.base_steps:  # Not cached, because datasets of one name can have different fits.
            networks = base_networks.restore_base_networks(batch.fitted_state, batch.dataset)
            generator, classifier = networks.gan.generator, networks.classifier
        else:
            if batch.dataset.name not in self._network_cache:
                with torch.random.fork_rng([]):
                    gan, classifier = map(load_trained, self.assets(batch.dataset))
                self._network_cache[batch.dataset.name] = gan.generator, classifier
            generator, classifier = deepcopy(self._network_cache[batch.dataset.name])
        cast(Generator, generator).apply_focus(get_resolved("focus", self.focus))
        return generator.to(batch.labels.device), classifier.to(batch.labels.device)

    @override
    def run(self, model: nn.Module, batch: Batch) -> Tensor:
        canvas = Canvas(batch.dataset)
        model = canvas.convert_model(model, batch.labels.device)
        return canvas.crop_images(self._search_latent_space(model, canvas.convert_batch(batch)))

    def _search_latent_space(self, model: nn.Module, batch: Batch) -> Tensor:
        generator, auxiliary_classifier = self._load_networks(batch)
        steps, temperature = get_resolved("steps", self.steps), get_resolved("temperature", self.temperature)
        initial_noise = sample_noise(generator, batch.labels)
        noise = initial_noise.clone().requires_grad_()
        optimizer = torch.optim.Adam([noise], get_resolved("rate", self.rate), (0.7, 0.99), fused=True)
        with torch.no_grad():
            result: Tensor = generator(initial_noise, batch.labels)
        indices = torch.arange(len(batch), device=noise.device)
        best_confidences = noise.new_full([len(batch)], -1)  # The highest of any adversarial image, or -1 if none.
        # A step is one forward and one backward pass.
        for step in range(limit_passes(2 * steps * get_resolved("restarts", self.restarts), batch) // 2):
            if step > 0 and step % steps == 0:
                noise.detach().copy_(initial_noise.normal_())
                optimizer.state.clear()
            active_batch = batch[indices]
            images = generator(noise[indices], active_batch.labels)
            margins = kit.compute_margin(model(images), active_batch)
            auxiliary_logits = auxiliary_classifier(images)
            confidences = auxiliary_logits.detach().softmax(1).gather(1, active_batch.labels[:, None])[:, 0]

            is_adversarial = margins >= ROUNDING_MARGIN
            scores = confidences.where(is_adversarial, -1)
            update_mask = kit.expand_per_image(scores >= best_confidences[indices])
            result[indices] = images.detach().where(update_mask, result[indices])
            best_confidences[indices] = best_confidences[indices].maximum(scores)

            losses = (HINGE_MARGIN - margins).relu()
            losses = losses + self.drift * (noise[indices] - initial_noise[indices]).square().mean(1)
            class_losses = cross_entropy(auxiliary_logits / temperature, active_batch.labels, reduction="none")
            losses = losses + self.keeper * class_losses
            is_confident = scores >= get_resolved("confidence", self.confidence)
            indices = indices[~(is_confident & (auxiliary_logits.argmax(1) == active_batch.labels))]
            if not len(indices):
                break
            (noise.grad,) = torch.autograd.grad(losses.sum(), noise)
            optimizer.step()
        return result

    @override
    @torch.no_grad()
    def baseline(self, batch: Batch) -> Tensor:
        canvas = Canvas(batch.dataset)
        batch = canvas.convert_batch(batch)
        generator, _ = self._load_networks(batch)
        return canvas.crop_images(generator(sample_noise(generator, batch.labels), batch.labels))
