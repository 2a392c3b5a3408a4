"""Reads the IDX files of MNIST and Fashion-MNIST."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from bench.core.dataset import Split

IMAGE_SHAPE = (1, 28, 28)
FILE_NAMES = {
    "train": ("train-images-idx3-ubyte", "train-labels-idx1-ubyte"),
    "test": ("t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte"),
}


def iterate_candidate_paths(directories: Sequence[Path], name: str) -> Iterator[Path]:
    """Yield each path at which the file `name` may be, compressed or not.

    An archive stores its file as `train-images.idx3-ubyte`, and some tools unpack it into a directory of its own.
    """
    spellings = (name, name.replace("-idx", ".idx"))
    for directory in directories:
        for spelling in spellings:
            yield directory / spelling
            yield directory / f"{spelling}.gz"
            yield from (directory / spelling / inner_spelling for inner_spelling in spellings)


def parse_split(images: bytes, labels: bytes) -> Split:
    """Parse the decompressed files `images` and `labels`, whose checksums have matched."""
    pixels = torch.frombuffer(bytearray(images), dtype=torch.uint8, offset=16).view(-1, *IMAGE_SHAPE)
    return Split(pixels, torch.frombuffer(bytearray(labels), dtype=torch.uint8, offset=8).long())
