"""A model file: `load` returns a classifier of images in [0, 1], so the normalization is inside it."""

import timm
from torch import nn
from torchvision.transforms import Normalize


def load():
    """Return an ImageNet ResNet-18."""
    network = timm.create_model("resnet18.a1_in1k", pretrained=True)
    return nn.Sequential(Normalize(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)), network)
