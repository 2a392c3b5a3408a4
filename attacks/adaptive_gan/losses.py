"""The terms of the generator's loss other than the GAN loss.

`base_images` are the base generator's images for the same noise as `images`.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, cosine_similarity, cross_entropy

from bench import Batch, kit
from bench.training import augmentation

from .settings import Loss

MAX_ZOOM_CHANGE = 0.15


def compute_attack_loss(logits: Tensor, batch: Batch, beta: float, margin: float, loss: Loss = "ce") -> Tensor:
    """Return the loss toward the target classes.

    For the cross-entropy at margin 0, beta 0 is the paper's equation 1 and beta 1 its equation 2.

    Args:
        logits: The target model's logits.
        batch: The source and target classes. Without target classes, the likeliest wrong classes are used.
        beta: The weight of the images that are already adversarial.
        margin: The logit margin above which an image counts as adversarial.
        loss: The cross-entropy, or the amount by which the logit margin is below `margin`.
    """
    margins = kit.compute_margin(logits, batch)
    weights = torch.where(margins > margin, beta, 1.0)
    if loss == "cw":
        return ((margin - margins) * weights).mean()
    targets = batch.targets
    if targets is None:
        targets = logits.detach().scatter(1, batch.labels[:, None], -torch.inf).argmax(1)
    return (cross_entropy(logits, targets, reduction="none") * weights).mean()


def compute_source_class_loss(auxiliary_classifier: nn.Module, images: Tensor, sources: Tensor) -> Tensor:
    """Return the auxiliary classifier's cross-entropy for the classes `sources`.

    Random shifts and noise make high-frequency patterns ineffective, and a temperature of 2 requires a wide margin.
    """
    augmented_images = augmentation.add_noise(augmentation.shift_images(images, 1), 0.2)
    return cross_entropy(auxiliary_classifier(augmented_images) / 2, sources)


def compute_pixel_loss(images: Tensor, base_images: Tensor) -> Tensor:
    """Return the mean squared error in pixels."""
    return (images - base_images).square().mean()


def compute_edge_loss(images: Tensor, base_images: Tensor) -> Tensor:
    """Return the cosine distance between the high-pass filtered grayscale images. It ignores color and contrast."""
    return 1 - cosine_similarity(extract_edges(images), extract_edges(base_images)).mean()


def extract_edges(images: Tensor) -> Tensor:
    """Return each image in grayscale, high-pass filtered and flattened."""
    grayscale = images.mean(1, keepdim=True)
    return (grayscale - avg_pool2d(grayscale, 5, 1, 2, count_include_pad=False)).flatten(1)


def compute_feature_loss(features: Tensor, base_features: Tensor) -> Tensor:
    """Return the mean squared error in a network's features, relative to the variance of `base_features` by image."""
    return (features - base_features).square().mean() / (base_features.float().var(0).mean() + 1e-8)


def compute_feature_map_loss(auxiliary_classifier: nn.Sequential, images: Tensor, base_images: Tensor) -> Tensor:
    """Return the feature loss in the classifier's last feature map.

    Both images get the same random zoom, so that no change can hide between the strides of its convolutions.
    """
    first_flatten = next(index for index, layer in enumerate(auxiliary_classifier) if isinstance(layer, nn.Flatten))
    pairs = augmentation.zoom_images(torch.cat([images, base_images], 1), images.shape[-1], MAX_ZOOM_CHANGE)
    feature_maps, base_feature_maps = auxiliary_classifier[:first_flatten](torch.cat(pairs.chunk(2, 1))).chunk(2)
    return compute_feature_loss(feature_maps, base_feature_maps)
