"""Trains a GAN to attack one target."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from bench import Batch, Dataset, FitContext, kit
from bench.training import load_trained
from bench.training.convnet import extract_penultimate_features

from ..gan.conditioning import ModulatedGenerator, select_modes
from ..gan.dcgan import SpectralDiscriminator
from ..gan.defaults import DCGAN_RATE, SNGAN_RATE
from ..gan.discriminator import HingeGANLoss
from ..gan.generator import sample_noise
from ..gan.pretrained import get_bundled_path
from ..gan.recipes import GAN, build_gan_loss, get_hidden_layers
from ..gan.refiner import RefinerUNet
from ..gan.training_loop import Features, GANLoss, build_optimizers, train_gan
from . import losses
from .attack_weight import AttackWeight
from .semantic_loss import ConvNeXtEncoder, SemanticLoss
from .settings import FitSettings

DISCRIMINATOR_RATE = 0.005
"""The learning rate of a projection discriminator."""
HEAD_CLASS_WEIGHT = 0.7
"""Within the GAN loss, the weight of the discriminator heads' cross-entropy for the source class."""
LIKENESS_CLASS_WEIGHT = 0.15
"""Within the `likeness` loss, the weight of the source class's cross-entropy on the ImageNet features."""
MODE_START_FRACTION = 0.56
"""The fraction of the steps after which the modes of a class pair differ. Until then they share all its gradients."""
SHIFT_WEIGHT = 0.3
"""The weight of the mean squared translation, in pixels."""
MAX_PAIRED_CLASS_COUNT = 16
"""Above this number of classes, a refiner has embeddings for each source and each target class, and not for pairs."""
MIN_REAL_IMAGE_COUNT, MAX_REAL_IMAGE_COUNT = 100, 6000
"""The bounds on the real images of the `semantic` loss. Between them, it has half as many as the fit generates."""

Regularizer = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Maps generated images, the base generator's images for the same noise, and the source classes to a loss."""


class History(nn.Module):
    """The target's results on each training batch.

    Attributes:
        shares: For each step, the fraction of images classified as their source class, and the adversarial fraction.
    """

    shares: Tensor

    def __init__(self, steps: int) -> None:
        super().__init__()
        self.register_buffer("shares", torch.zeros(steps, 2))

    def record_step(self, step: Tensor, logits: Tensor, batch: Batch) -> Tensor:
        """Store the row of `step`, a one-element tensor, from the `logits` on `batch`. Return its success rate."""
        outcomes = torch.stack([logits.argmax(1) == batch.labels, kit.compute_margin(logits, batch) > 0])
        row = outcomes.float().mean(1)
        self.shares.index_copy_(0, step, row[None])
        return row[1]


def build_attack_network(
    generator: nn.Module, settings: FitSettings, dataset: Dataset, device: torch.device
) -> RefinerUNet | ModulatedGenerator:
    """Return the network to train: a refiner of images, or at `settings.retouch` 0 the modulated `generator`."""
    class_count = len(dataset.classes)
    if settings.retouch > 0:
        per_pair = class_count <= MAX_PAIRED_CLASS_COUNT
        return RefinerUNet(dataset.shape, class_count, settings.retouch, settings.shift, per_pair).to(device)
    return ModulatedGenerator(generator, class_count, device, settings.modes)


def _build_generator_optimizers(
    network: RefinerUNet | ModulatedGenerator, settings: FitSettings
) -> list[torch.optim.Optimizer]:
    if isinstance(network, RefinerUNet):
        return network.build_optimizers(settings.rate)
    embeddings = [*network.steers.parameters(), *network.modes.parameters()]
    modulation_optimizer = torch.optim.Adam(embeddings, settings.pair_rate, (0.5, 0.99), fused=True)
    return [*build_optimizers(network.base, get_hidden_layers(network.base), settings.rate), modulation_optimizer]


def _prepare_discriminator(
    discriminator: nn.Module | None, auxiliary_classifier: nn.Sequential, settings: FitSettings, context: FitContext
) -> tuple[GANLoss | None, list[torch.optim.Optimizer]]:
    """Return the GAN loss and the optimizers of `discriminator`, or neither if the fit uses no discriminator."""
    if discriminator is None or settings.realism == 0:
        return None, []
    is_untrained = settings.start == "scratch"
    gan_loss = build_gan_loss(
        discriminator, auxiliary_classifier, context, is_untrained=is_untrained, head_class_weight=HEAD_CLASS_WEIGHT
    )
    hidden_layers = get_hidden_layers(discriminator)
    learning_rate = DCGAN_RATE if hidden_layers is None else DISCRIMINATOR_RATE
    if isinstance(discriminator, SpectralDiscriminator):
        learning_rate = SNGAN_RATE
    return gan_loss, build_optimizers(discriminator, hidden_layers, learning_rate)


def _build_likeness_loss(
    auxiliary_classifier: nn.Sequential, settings: FitSettings, context: FitContext
) -> Regularizer:
    """Return a loss in the bundled discriminator's input features: ImageNet's, or else the auxiliary classifier's."""

    def compute_auxiliary_loss(images: Tensor, base_images: Tensor, labels: Tensor) -> Tensor:
        features = extract_penultimate_features(auxiliary_classifier, images)
        return losses.compute_feature_loss(features, extract_penultimate_features(auxiliary_classifier, base_images))

    if settings.base_steps > 0:
        return compute_auxiliary_loss
    discriminator = load_trained(get_bundled_path(context.dataset, "gan")).discriminator.to(context.device)
    heads = discriminator.heads
    if heads is None:
        return compute_auxiliary_loss
    resnet = HingeGANLoss(discriminator, auxiliary_classifier).resnet

    def compute_imagenet_loss(images: Tensor, base_images: Tensor, labels: Tensor) -> Tensor:
        features, base_features = heads.standardize(resnet(images)), heads.standardize(resnet(base_images))
        class_loss = cross_entropy(heads.classify_last_stage(features), labels)
        return (
            losses.compute_feature_loss(features["stage2"], base_features["stage2"])
            + LIKENESS_CLASS_WEIGHT * class_loss
        )

    return compute_imagenet_loss


def _build_regularizers(
    settings: FitSettings, auxiliary_classifier: nn.Sequential, context: FitContext
) -> list[tuple[float, Regularizer]]:
    """Return the weight and the function of each enabled loss on the distance from the base generator's images."""
    regularizers: list[tuple[float, Regularizer]] = []
    if settings.anchor > 0:
        regularizers.append((settings.anchor, lambda images, base, _: losses.compute_pixel_loss(images, base)))
    if settings.edges > 0:
        regularizers.append((settings.edges, lambda images, base, _: losses.compute_edge_loss(images, base)))
    if settings.likeness > 0:
        regularizers.append((settings.likeness, _build_likeness_loss(auxiliary_classifier, settings, context)))
    if settings.feature_map > 0:
        compute_loss = partial(losses.compute_feature_map_loss, auxiliary_classifier)
        regularizers.append((settings.feature_map, lambda images, base, _: compute_loss(images, base)))
    return regularizers


def _build_semantic_loss(settings: FitSettings, context: FitContext) -> SemanticLoss:
    image_count = min(max(settings.steps * settings.batch_size // 2, MIN_REAL_IMAGE_COUNT), MAX_REAL_IMAGE_COUNT)
    encoder = ConvNeXtEncoder().to(context.device)
    images, labels = context.train.take(slice(image_count))
    group_count = len(context.dataset.classes) * settings.modes
    return SemanticLoss(encoder, images, labels, settings.batch_size, settings.diversity, group_count)


def adapt_gan(
    gan: GAN, auxiliary_classifier: nn.Sequential, settings: FitSettings, model: nn.Module, context: FitContext
) -> dict[str, Tensor]:
    """Train the network from `build_attack_network` against `model`.

    Args:
        gan: The base GAN, which is modified in place.
        auxiliary_classifier: The classifier that preserves the source class.
        settings: The schedule and the loss weights.
        model: The target.
        context: The training data and the goal.

    Returns:
        The network's state dict, and under the key "history" the table of `History`.
    """
    device = context.device
    base_generator = deepcopy(gan.generator).to(device).eval().requires_grad_(False)
    gan.to(device).requires_grad_().train()
    # A pretrained generator stays in eval mode, so that no image depends on the others in its batch.
    gan.generator.train(settings.start == "scratch")
    network = build_attack_network(gan.generator, settings, context.dataset, device)
    auxiliary_classifier.to(device)
    gan_loss, discriminator_optimizers = _prepare_discriminator(
        gan.discriminator, auxiliary_classifier, settings, context
    )
    regularizers = _build_regularizers(settings, auxiliary_classifier, context)
    needs_base_images = settings.retouch > 0 or len(regularizers) > 0
    history = History(settings.steps).to(device)
    attack_weight = AttackWeight(settings.success, settings.steps).to(device)
    checkpointed: dict[str, Any] = {"history": history, "attack_weight": attack_weight}
    semantic_loss = _build_semantic_loss(settings, context) if settings.semantic > 0 else None
    if semantic_loss is not None:
        checkpointed["queues"] = semantic_loss.queues

    def generate_batch(step: Tensor, real_images: Tensor, labels: Tensor) -> tuple[Features, Tensor]:
        noise = sample_noise(base_generator, labels)
        targets = context.targets_for(labels)
        batch = Batch(None, labels, targets)
        base_images = base_generator(noise, labels) if needs_base_images else None
        has_modes = (step >= MODE_START_FRACTION * settings.steps) & (settings.modes > 1)
        penalties = []
        if isinstance(network, RefinerUNet) and base_images is not None:
            base_images, squared_shift = network.translate_images(base_images, labels, targets)
            penalties.append(SHIFT_WEIGHT * squared_shift)
            images = network(base_images, labels, targets)
        else:
            images = network(noise, labels, targets, has_modes.float())
        logits = model(images).float()
        features = {} if gan_loss is None else gan_loss.extract_features(images)
        alpha = settings.alpha * attack_weight.update_factor(step, history.record_step(step, logits.detach(), batch))

        attack_loss = alpha * losses.compute_attack_loss(logits, batch, settings.beta, settings.margin, settings.loss)
        if settings.keeper > 0:
            penalties.append(settings.keeper * losses.compute_source_class_loss(auxiliary_classifier, images, labels))
        if semantic_loss is not None:
            # Each mode of each pair has its own real images. Repulsion alone does not separate the modes visibly.
            groups = (labels if targets is None else targets) * settings.modes + select_modes(noise, settings.modes)
            loss = semantic_loss.compute_loss(step, images, labels, groups.where(has_modes, -1))
            penalties.append(settings.semantic * loss)
        if base_images is not None:
            penalties += [weight * compute_loss(images, base_images, labels) for weight, compute_loss in regularizers]
        return features, attack_loss + sum(penalties)

    train_gan(
        network,
        generate_batch,
        gan_loss,
        context,
        generator_optimizers=_build_generator_optimizers(network, settings),
        discriminator_optimizers=discriminator_optimizers,
        steps=settings.steps,
        batch_size=settings.batch_size,
        gan_loss_weight=settings.realism,
        **checkpointed,
    )
    return network.state_dict() | {"history": history.shares}
