"""DINOv2 (Oquab et al., 2023, arXiv 2304.07193): features that were learned without CIFAR-10 and without labels."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from bench.training.convnet import ImageNetNormalization
from bench.utils.downloads import HubModel
from bench.utils.hashing import PinnedModule, hash_values

DINOV2_SMALL = HubModel(
    "facebook/dinov2-small",
    revision="ed25f3a31f01632728cabb09d1542f84ab7b0056",
    sha256="ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1",
)
WIDTH = 384
"""The number of features."""
PATCH_SIZE = 14
IMAGE_SIZE = 98
"""Images are resized to 7x7 patches."""

_TIMM_NAMES = {
    "embeddings.cls_token": "cls_token",
    "embeddings.position_embeddings": "pos_embed",
    "embeddings.patch_embeddings.projection": "patch_embed.proj",
    "encoder.layer": "blocks",
    "attention.attention.query": "attn.qkv",
    "attention.output.dense": "attn.proj",
    "layer_scale1.lambda1": "ls1.gamma",
    "layer_scale2.lambda1": "ls2.gamma",
    "layernorm": "norm",
}
"""timm's replacement for each part of a tensor name in `DINOV2_SMALL`, which is in the format of `transformers`."""


class Backbone(PinnedModule):
    """timm's ViT-S/14 with the weights of `DINOV2_SMALL`. Its hash depends on the revision, and not on timm."""

    def __init__(self) -> None:
        super().__init__(hash_values(DINOV2_SMALL.repository, DINOV2_SMALL.revision, IMAGE_SIZE))
        self.normalize = ImageNetNormalization()
        self.network = DINOV2_SMALL.build_timm_model("vit_small_patch14_dinov2", _convert_to_timm, img_size=IMAGE_SIZE)

    def forward(self, images: Tensor) -> Tensor:
        """Return the class token of each of `images`, which are in [0, 1]."""
        features: Tensor = self.network(interpolate(self.normalize(images), IMAGE_SIZE, mode="bicubic"))
        return features


def _convert_to_timm(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Rename `tensors`, concatenate each query, key and value, and resample the position embeddings."""
    from timm.layers.pos_embed import resample_abs_pos_embed

    converted = {}
    for name, tensor in tensors.items():
        if ".key." in name or ".value." in name or name == "embeddings.mask_token":
            continue
        if ".query." in name:
            tensor = torch.cat([tensors[name.replace("query", part)] for part in ("query", "key", "value")])
        for old, new in _TIMM_NAMES.items():
            name = name.replace(old, new)
        converted[name] = tensor
    # The bundled probe was fitted without antialiasing. timm's default, with it, changes the features by 30%.
    grid_size = [IMAGE_SIZE // PATCH_SIZE] * 2
    converted["pos_embed"] = resample_abs_pos_embed(converted["pos_embed"], grid_size, antialias=False)
    return converted
