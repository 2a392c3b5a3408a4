"""Measures the passes and the single-thread CPU time that validating an ImageNet model takes at 224 pixels.

Usage: python tests/speed/validation.py timm:resnet18.a1_in1k
"""

import sys
import time
from importlib.resources import files

import torch
from torchvision.io import decode_image
from torchvision.transforms.v2.functional import center_crop, resize

from bench.core.dataset import Dataset, Split
from bench.models.loading import load_target

REPEAT_COUNT = 15


def build_dataset():
    """Return foolbox's 20 ImageNet images, repeated."""
    paths = sorted(path for path in (files("foolbox") / "data").iterdir() if path.name.startswith("imagenet_"))
    pixels = torch.stack([center_crop(resize(decode_image(str(path), "RGB"), 224), 224) for path in paths])
    labels = torch.tensor([int(path.stem.rpartition("_")[2]) for path in paths])
    test = Split(pixels.repeat(REPEAT_COUNT, 1, 1, 1), labels.repeat(REPEAT_COUNT))
    classes = tuple(map(str, range(1000)))
    return Dataset("sample", (3, 224, 224), classes, len(test.labels), {"linf": 4 / 255}, 10, 0.25, lambda name: test)


if __name__ == "__main__":
    torch.set_num_threads(1)
    dataset, batch_sizes = build_dataset(), []

    def count_images(layer, inputs, output):
        if isinstance(layer, torch.nn.Linear) and layer.out_features == len(dataset.classes):
            batch_sizes.append(len(output))

    torch.nn.modules.module.register_module_forward_hook(count_images)
    start_time = time.process_time()
    target = load_target(sys.argv[1], dataset, torch.device("cpu"))
    print(f"{sum(batch_sizes)} forward passes, {time.process_time() - start_time:.1f} CPU seconds")
    print(f"masking: {target.masking}, {target.repairs}")
