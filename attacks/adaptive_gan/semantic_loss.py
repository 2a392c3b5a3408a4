"""A loss that makes generated images recognizable and diverse, in the features of a frozen ImageNet ConvNeXt.

It estimates two densities at each generated image, with a kernel on the cosine similarity: that of real images of the
source class, which it maximizes, and that of recently generated images, which it minimizes. At equal weights this is
the reverse Kullback-Leibler divergence, which a GAN estimates with a discriminator that it first has to train.

The ConvNeXt (Liu et al., 2022; timm's weights) is supervised on ImageNet, and is independent of every judge.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, layer_norm, normalize, one_hot

from bench.training import augmentation
from bench.training.convnet import ImageNetNormalization
from bench.utils.downloads import HubModel

from .losses import extract_edges

CONVNEXT_TINY = HubModel(
    "timm/convnext_tiny.in12k_ft_in1k",
    revision="aa096f03029c7f0ec052013f64c819b34f8ad790",
    sha256="a1aefa409b513cf209b085424eb3efffe4e4a9f511491bc2c12ea35209e6bb95",
)
INPUT_SIDE = 96
MAX_ZOOM_CHANGE = 0.15
MAX_NOISE_STD = 0.03
"""The features are nearly invariant to contrast. Without noise, a faint image would cost no more than a clear one."""
KERNEL_TEMPERATURE = 0.1
QUEUE_SIZE = 512
"""The minimum number of recently generated images in the density estimate."""
ATYPICAL_FRACTION = 0.3
"""The fraction of each class's real images, with the lowest probe scores, that the density estimate omits."""
GROUP_BONUS = 0.5
"""The amount added to the similarity of the real images in a generated image's group."""
PROBE_SCALE = 8.0
"""The factor from the probe's least-squares scores to logits."""
PROBE_WEIGHT = 1 / 30
GRAIN_WEIGHT = 0.7
GRAIN_CONTRAST_OFFSET = 0.1
MAX_EDGE_SIMILARITY = 0.4
"""Above this cosine similarity to a recent image's edges, an image is penalized as a repetition of its layout."""
REPETITION_WEIGHT = 0.5
CHUNK_SIZE = 50


class ConvNeXtEncoder(nn.Module):
    """Maps randomly flipped and zoomed images to the mean features of ConvNeXt's last two stages."""

    def __init__(self) -> None:
        super().__init__()
        self.normalize = ImageNetNormalization()
        self.network: Any = CONVNEXT_TINY.build_timm_model("convnext_tiny", num_classes=0)
        self.requires_grad_(False).to(memory_format=torch.channels_last)  # type: ignore[call-overload, unused-ignore]

    def forward(self, images: Tensor) -> Tensor:
        """Return a feature vector for each of `images`, which are in [0, 1]."""
        images = augmentation.zoom_images(augmentation.flip_images(images), INPUT_SIDE, MAX_ZOOM_CHANGE)
        inputs = self.normalize(images).contiguous(memory_format=torch.channels_last)
        third_stage = self.network.stages[:3](self.network.stem(inputs))
        last_features = self.network.forward_head(self.network.stages[3](third_stage))
        return torch.cat([last_features, layer_norm(third_stage.mean((2, 3)), third_stage.shape[1:2])], 1).float()


class FeatureQueue(nn.Module):
    """The feature vectors of the most recent batches."""

    batches: Tensor

    def __init__(self, batch_size: int, feature_count: int) -> None:
        super().__init__()
        self.register_buffer("batches", torch.zeros(-(-QUEUE_SIZE // batch_size), batch_size, feature_count))

    def exchange_batch(self, step: Tensor, features: Tensor) -> Tensor:
        """Return the stored features, and then replace the oldest batch with `features`. `step` has one element."""
        stored_features = self.batches.flatten(0, 1).clone()
        self.batches.index_copy_(0, step % len(self.batches), features.detach()[None])
        return stored_features


class SemanticLoss:
    """The two density terms, a linear probe's cross-entropy, and penalties on grain and on repeated layouts.

    Args:
        encoder: Maps images to feature vectors.
        real_images: The real images of the density estimate and the probe.
        real_labels: Their classes. Each class must occur.
        batch_size: The number of images in each call of `compute_loss`.
        diversity: The weight of the generated images' density, relative to that of the real ones.
        group_count: The number of equal groups into which each class's real images are divided.

    Attributes:
        queues: The features and the edges of the recent images. A checkpoint needs no other state.
    """

    def __init__(
        self,
        encoder: nn.Module,
        real_images: Tensor,
        real_labels: Tensor,
        batch_size: int,
        diversity: float,
        group_count: int = 1,
    ) -> None:
        self.encoder, self.diversity = encoder, diversity
        with torch.no_grad():
            features = torch.cat([encoder(chunk) for chunk in real_images.split(CHUNK_SIZE)])
        self.mean = features.mean(0)
        features = normalize(features - self.mean)
        memberships = one_hot(real_labels).float()
        ridge = features.T @ features + torch.eye(features.shape[1], device=features.device)
        self.probe = torch.linalg.solve(ridge, features.T @ memberships)
        scores = (features @ self.probe).where(memberships == 1, torch.nan)
        is_typical = (scores >= scores.nanquantile(ATYPICAL_FRACTION, 0)).any(1)
        self.real_features, self.real_labels = features[is_typical], real_labels[is_typical]
        ranks_in_class = (memberships[is_typical].cumsum(0) * memberships[is_typical]).sum(1).long()
        self.real_groups = ranks_in_class % group_count
        self.real_grain = compute_grain(real_images).mean(0)
        self.feature_queue = FeatureQueue(batch_size, features.shape[1])
        self.edge_queue = FeatureQueue(batch_size, real_images[0, 0].numel())
        self.queues = nn.ModuleList([self.feature_queue, self.edge_queue]).to(features.device)

    def compute_loss(self, step: Tensor, images: Tensor, labels: Tensor, groups: Tensor) -> Tensor:
        """Return the loss of a batch of generated images, and enqueue them.

        Args:
            step: The index of the training step, as a one-element tensor.
            images: The generated images.
            labels: Their source classes.
            groups: For each image, the group of real images that it should resemble most, or -1 for no preference.
        """
        features = normalize(self.encoder(augmentation.add_noise(images, MAX_NOISE_STD)) - self.mean)
        with torch.autocast(images.device.type, enabled=False):
            real_similarities = (features @ self.real_features.T).where(labels[:, None] == self.real_labels, -torch.inf)
            real_similarities = real_similarities + GROUP_BONUS * (groups[:, None] == self.real_groups)
            generated_similarities = features @ self.feature_queue.exchange_batch(step, features).T
            density_loss = self.diversity * _compute_log_density(generated_similarities)
            density_loss = density_loss - _compute_log_density(real_similarities)
            probe_loss = cross_entropy(PROBE_SCALE * features @ self.probe, labels)
            grain_loss = (compute_grain(images) - self.real_grain).relu().sum(1).mean()
            edges = normalize(extract_edges(images))
            edge_similarities = edges @ self.edge_queue.exchange_batch(step, edges).T
            repetition_loss = self.diversity * (edge_similarities.amax(1) - MAX_EDGE_SIMILARITY).relu().mean()
        loss: Tensor = density_loss + PROBE_WEIGHT * probe_loss + GRAIN_WEIGHT * grain_loss
        return loss + REPETITION_WEIGHT * repetition_loss


def _compute_log_density(similarities: Tensor) -> Tensor:
    """Return the mean log kernel density of the rows of `similarities`, up to a constant and in units of similarity."""
    return KERNEL_TEMPERATURE * (similarities / KERNEL_TEMPERATURE).logsumexp(1).mean()


def compute_grain(images: Tensor) -> Tensor:
    """Return each image's RMS response to a checkerboard and to 1-pixel stripes on each axis, relative to its contrast.

    The generator's sub-pixel convolution makes such patterns easily, and the ConvNeXt takes them for texture.
    """
    responses = [images.diff(dim=2).diff(dim=3), images.diff(n=4, dim=2) / 4, images.diff(n=4, dim=3) / 4]
    energies = torch.stack([response.square().mean((1, 2, 3)) for response in responses], 1)
    contrast = (images.var((2, 3)).mean(1, keepdim=True) + 1e-6).sqrt()
    return (energies + 1e-6).sqrt() / (contrast + GRAIN_CONTRAST_OFFSET)
