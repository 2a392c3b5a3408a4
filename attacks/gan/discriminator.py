"""The default discriminator: hinge loss, spectral norm and a projection on the class (Miyato and Koyama, 2018).

Besides the pixels it reads frozen features, which encode shapes from the first step (after Sauer et al., 2021).
"""

from collections.abc import Sequence
from typing import override

import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d, cross_entropy, leaky_relu, relu
from torch.nn.utils.parametrizations import spectral_norm

from bench.training import augmentation
from bench.utils.errors import check_usage

from .features import STAGE_WIDTHS, ResNet
from .generator import NEGATIVE_SLOPE, parse_layers
from .training_loop import Features, GANLoss

HEAD_WIDTHS, HEAD_STRIDES = (48, 96, 128), (2, 1, 1)


def extract_auxiliary_features(classifier: nn.Sequential, images: Tensor) -> Features:
    """Return the last feature map of `classifier` at each resolution, keyed by side length, and its "logits"."""
    activations = images.clone(memory_format=torch.channels_last)
    features = {}
    for layer in classifier:
        activations = layer(activations)
        if activations.ndim == 4:
            features[str(activations.shape[-1])] = activations
    return features | {"logits": activations}


def _project_on_class(scores: Tensor, labels: Tensor) -> Tensor:
    """Return channel 0 of `scores`, which is unconditional, plus the channel of each image's class."""
    channel_indices = (1 + labels)[:, None, None, None].expand_as(scores[:, :1])
    return scores[:, 0].float() + scores.gather(1, channel_indices)[:, 0]


class PatchDiscriminator(nn.Module):
    """Scores the patches of an image after every layer. The last layer's only patch is the whole image.

    Args:
        sample_features: An output of `extract_auxiliary_features`, from which the input shapes are read.
        layers: The layer widths, as `parse_layers` reads them.

    Attributes:
        patches: The scoring layer after each layer of `body`.
        loss_weights: The weight of each layer's scores. The last one equals the sum of the others.
    """

    def __init__(self, sample_features: Features, layers: str) -> None:
        super().__init__()
        self.input_side = side = max(int(name) for name in sample_features if name.isdigit())
        in_channels, score_count = 0, 1 + sample_features["logits"].shape[1]
        layer_specs = parse_layers("discriminator", layers)
        self.body, self.patches = nn.ModuleList(), nn.ModuleList()
        for depth, (width, downsamples) in enumerate(layer_specs, 1):
            if str(side) in sample_features:
                in_channels += sample_features[str(side)].shape[1]
            kernel_size, stride = (4, 2) if downsamples else (3, 1)
            self.body.append(spectral_norm(nn.Conv2d(in_channels, width, kernel_size, stride, 1)))
            in_channels, side = width, side // stride
            check_usage(side >= 1, f"discriminator={layers!r} reduces the image to 0 pixels; remove an x")
            self.patches.append(spectral_norm(nn.Conv2d(width, score_count, side if depth == len(layer_specs) else 1)))
        inner_layer_count = len(layer_specs) - 1
        self.loss_weights = [1 / inner_layer_count] * inner_layer_count + [1.0]

    def forward(self, features: Features, labels: Tensor) -> list[Tensor]:
        """Return a map of real-or-fake scores for each layer."""
        activations, scores = features[str(self.input_side)], []
        for depth, (layer, scoring_layer) in enumerate(zip(self.body, self.patches, strict=True)):
            key = str(activations.shape[-1])
            if depth > 0 and key in features:
                activations = torch.cat([activations, features[key]], 1)
            activations = leaky_relu(layer(activations), NEGATIVE_SLOPE, inplace=True)
            scores.append(_project_on_class(scoring_layer(activations), labels))
        return scores


class FeatureHeads(nn.Module):
    """Scores each stage of the ImageNet features separately, and learns to classify real images from them.

    Args:
        class_count: The number of classes.

    Attributes:
        namer: The linear probe on the last stage.
    """

    def __init__(self, class_count: int) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.BatchNorm2d(width, affine=False, momentum=None) for width in STAGE_WIDTHS)
        self.bodies = nn.ModuleList(map(_build_head_body, STAGE_WIDTHS, HEAD_WIDTHS, HEAD_STRIDES))
        self.scores = nn.ModuleList(spectral_norm(nn.Conv2d(width, 1 + class_count, 1)) for width in HEAD_WIDTHS)
        self.namer = nn.Linear(4 * STAGE_WIDTHS[-1], class_count)

    def calibrate(self, feature_maps: Sequence[Tensor]) -> None:
        """Set the normalization statistics from real images. A floor on the std limits the gain of rare features."""
        for norm, features in zip(self.norms, feature_maps, strict=True):
            norm.get_buffer("running_mean").copy_(features.mean((0, 2, 3)))
            norm.get_buffer("running_var").copy_((features.std((0, 2, 3)) + 0.3 * features.std()) ** 2)

    def standardize(self, feature_maps: Sequence[Tensor]) -> Features:
        """Return the ResNet's normalized `feature_maps`, keyed "stage0", "stage1" and so on."""
        return {f"stage{depth}": norm.eval()(feature_maps[depth]) for depth, norm in enumerate(self.norms)}

    def forward(self, features: Features, labels: Tensor) -> tuple[list[Tensor], Tensor]:
        """Return a map of real-or-fake scores for each stage, and the class logits."""
        hidden_maps = [body(features[f"stage{depth}"]) for depth, body in enumerate(self.bodies)]
        scores = [
            _project_on_class(scoring_layer(hidden_map), labels)
            for scoring_layer, hidden_map in zip(self.scores, hidden_maps, strict=True)
        ]
        return scores, self.classify_last_stage(features)

    def classify_last_stage(self, features: Features) -> Tensor:
        """Return the class logits of a linear probe on the last stage."""
        logits: Tensor = self.namer(adaptive_avg_pool2d(features[f"stage{len(self.norms) - 1}"], 2).flatten(1))
        return logits


def _build_head_body(in_channels: int, width: int, stride: int) -> nn.Sequential:
    return nn.Sequential(
        spectral_norm(nn.Conv2d(in_channels, width, kernel_size=stride, stride=stride)),
        nn.LeakyReLU(NEGATIVE_SLOPE, inplace=True),
        spectral_norm(nn.Conv2d(width, width, 3, 1, 1)),
        nn.LeakyReLU(NEGATIVE_SLOPE, inplace=True),
    )


class Discriminator(nn.Module):
    """The trainable layers of the discriminator, and the settings of its preprocessing.

    Args:
        patches: The layers on the pixels and the auxiliary classifier's features.
        heads: The layers on the ImageNet features, if those are used.
        imagenet_side: The input size of the ImageNet network.
    """

    def __init__(self, patches: PatchDiscriminator, heads: FeatureHeads | None, imagenet_side: int) -> None:
        super().__init__()
        self.patches, self.heads, self.imagenet_side = patches, heads, imagenet_side

    @property
    def hidden(self) -> nn.Module:
        """The layers that Muon trains."""
        layers = nn.ModuleList([self.patches.body[1:]])
        if self.heads is not None:
            layers.append(self.heads.bodies)
        return layers

    def forward(self, features: Features, labels: Tensor) -> tuple[list[tuple[float, Tensor]], Tensor | None]:
        """Return (loss weight, map of real-or-fake scores) pairs, and the heads' class logits if there are heads."""
        weighted_scores = list(zip(self.patches.loss_weights, self.patches(features, labels), strict=True))
        if self.heads is None:
            return weighted_scores, None
        head_scores, logits = self.heads(features, labels)
        return weighted_scores + [(1.0, scores) for scores in head_scores], logits


class HingeGANLoss(GANLoss):
    """The hinge losses, and two more terms for the generator.

    Args:
        network: The discriminator.
        auxiliary_classifier: The frozen classifier whose features the discriminator reads.
        auxiliary_class_weight: The weight of that classifier's cross-entropy.
        head_class_weight: The weight of the heads' cross-entropy.
    """

    def __init__(
        self,
        network: Discriminator,
        auxiliary_classifier: nn.Sequential,
        auxiliary_class_weight: float = 0.0,
        head_class_weight: float = 0.0,
    ) -> None:
        self.network: Discriminator = network
        self.auxiliary_classifier = auxiliary_classifier
        self.auxiliary_class_weight = auxiliary_class_weight
        self.head_class_weight = head_class_weight
        if network.heads is not None:
            self.resnet = ResNet(network.imagenet_side).to(next(network.parameters()).device)

    def calibrate(self, real_images: Tensor) -> None:
        """Set the normalization statistics of the heads, if there are any."""
        if self.network.heads is not None:
            self.network.heads.calibrate(self.resnet(real_images))

    @override
    def extract_features(self, images: Tensor) -> Features:
        features = extract_auxiliary_features(self.auxiliary_classifier, images)
        if self.network.heads is None:
            return features
        return features | self.network.heads.standardize(self.resnet(augmentation.shift_images(images, 1)))

    @override
    def compute_discriminator_loss(self, real: Features, fake: Features, labels: Tensor) -> Tensor:
        features = {name: torch.cat([real[name], fake[name]]) for name in real}
        signs = torch.cat([torch.ones_like(labels), -torch.ones_like(labels)])[:, None, None]
        weighted_scores, logits = self.network(features, labels.repeat(2))
        losses = [weight * relu(1 - signs * scores).mean() for weight, scores in weighted_scores]
        if logits is not None:
            losses.append(cross_entropy(logits[: len(labels)], labels))
        return torch.stack(losses).sum()

    @override
    def compute_generator_loss(self, fake: Features, labels: Tensor) -> Tensor:
        weighted_scores, logits = self.network(fake, labels)
        losses = [-weight * scores.mean() for weight, scores in weighted_scores]
        losses.append(self.auxiliary_class_weight * cross_entropy(fake["logits"], labels))
        if logits is not None:
            losses.append(self.head_class_weight * cross_entropy(logits, labels))
        return torch.stack(losses).sum()
