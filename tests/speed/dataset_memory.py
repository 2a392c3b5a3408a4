"""Measures the peak memory of `bench run` and `bench verify` on 1,000 classes at 224 pixels, against the image count.

Usage: python tests/speed/dataset_memory.py [COUNT ...]

The model is a nearest-color classifier, so that the harness, and not a network, determines the memory.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image

CLASS_COUNT = 1000
DEFAULT_IMAGE_COUNTS = (250, 1000, 4000)
MODEL_SOURCE = """
import torch


class NearestColor(torch.nn.Module):
    def forward(self, images):
        levels = (torch.arange(10, device=images.device) * 25 + 15) / 255
        return -1000 * (images.mean((2, 3))[:, None] - torch.cartesian_prod(levels, levels, levels)).square().sum(2)


def load():
    return NearestColor()
"""


def write_images(root, image_count):
    """Write uniform images whose color encodes the three digits of their class."""
    for label in range(CLASS_COUNT):
        directory = root / f"class{label:03}"
        directory.mkdir(parents=True)
        for index in range(label, image_count, CLASS_COUNT):
            color = tuple(25 * int(digit) + 15 for digit in f"{label:03}")
            Image.new("RGB", (256 + index % 3, 256), color).save(directory / f"{index}.jpg")


def measure_peak_megabytes(directory, arguments):
    """Run a command of bench in `directory`, and return its peak resident memory."""
    command = [sys.executable, "-m", "bench", *arguments.split(), "--target", "model.py:load", "--device", "cpu"]
    process = subprocess.Popen(command, cwd=directory, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        sys.exit(f"bench {arguments} failed")
    return usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def main():
    print("images  run, MB  verify, MB  record, kB")
    for image_count in map(int, sys.argv[1:] or DEFAULT_IMAGE_COUNTS):
        with TemporaryDirectory() as name:
            directory = Path(name)
            write_images(directory / "images", image_count)
            (directory / "model.py").write_text(MODEL_SOURCE)
            run_peak = measure_peak_megabytes(directory, "run --attack fgsm --dataset images --image-size 224")
            (record_path,) = directory.glob("results/runs/*/record.json")
            verify_peak = measure_peak_megabytes(directory, f"verify {json.loads(record_path.read_bytes())['run_id']}")
            record_size = record_path.stat().st_size / 1000
            print(f"{image_count:6}  {run_peak:7.0f}  {verify_peak:10.0f}  {record_size:10.0f}", flush=True)


if __name__ == "__main__":
    main()
