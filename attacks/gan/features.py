"""A frozen ImageNet ResNet-18, whose feature maps are inputs of the discriminator.

The weights are Wightman et al.'s (arXiv 2110.00476). They are independent of every judge.
"""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate
from torch.nn.utils.fusion import fuse_conv_bn_eval

from bench.training.convnet import ImageNetNormalization
from bench.utils.downloads import HubModel

RESNET18 = HubModel(
    "timm/resnet18.a1_in1k",
    revision="491b427b45c94c7fb0e78b5474cc919aff584bbf",
    sha256="80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612",
)
STAGE_WIDTHS = (64, 128, 256)
"""The output channels of each stage that is used."""


class ResNet(nn.Module):
    """The first three stages of timm's ResNet-18, with batch norm folded in and in channels-last layout.

    Args:
        side: The height and width to which images are resized.
    """

    def __init__(self, side: int) -> None:
        super().__init__()
        network = RESNET18.build_timm_model("resnet18", features_only=True, out_indices=(1, 2, 3))
        _fold_batch_norms(network)
        # ReLU commutes with max pooling, and after it has a quarter of the elements to process.
        network.act1, network.maxpool = network.maxpool, network.act1
        self.side, self.normalize, self.network = side, ImageNetNormalization(), network
        self.requires_grad_(False).to(memory_format=torch.channels_last)  # type: ignore[call-overload, unused-ignore]

    def forward(self, images: Tensor) -> list[Tensor]:
        """Return the feature map of each stage, for `images` in [0, 1]."""
        images = self.normalize(images).contiguous(memory_format=torch.channels_last)
        if images.shape[-1] != self.side:
            images = interpolate(images, self.side, mode="bilinear")
        feature_maps: list[Tensor] = self.network(images)
        return feature_maps


def _fold_batch_norms(module: nn.Module) -> None:
    """Fold each batch norm into the convolution that is registered before it, which in a ResNet is its input."""
    for (conv_name, conv), (norm_name, norm) in pairwise(list(module.named_children())):
        if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
            module.add_module(conv_name, fuse_conv_bn_eval(conv, norm))
            module.add_module(norm_name, nn.Identity())
    for child in module.children():
        _fold_batch_norms(child)
