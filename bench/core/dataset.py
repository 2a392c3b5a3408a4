"""The interface of a dataset plugin."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from bench.core.lazy_images import LazyImages, compute_chunk_size
from bench.utils.errors import BenchError

SplitName = Literal["train", "test"]


class Split(NamedTuple):
    """The training or test data of a dataset.

    Attributes:
        pixels: The images as stored: NCHW, uint8. Those of a user's dataset are read on demand, and are float32 in
            [0, 255] if they have more than 8 bits.
        labels: The class indices, int64.
    """

    pixels: Tensor | LazyImages
    labels: Tensor

    def to(self, device: torch.device) -> "Split":
        """Return this split on `device`."""
        return Split(self.pixels.to(device), self.labels.to(device))

    def take(self, rows: Tensor | slice) -> tuple[Tensor, Tensor]:
        """Return the selected images, as float32 in [0, 1], and their labels."""
        return self.pixels[rows].float() / 255, self.labels[rows]

    def first(self, count: int, excluded_label: int | None = None) -> "Split":
        """Return the first `count` images, or as many as there are, whose label is not `excluded_label`."""
        indices = slice(count) if excluded_label is None else (self.labels != excluded_label).nonzero()[:count, 0]
        return self.select(indices)

    def select(self, rows: Tensor | slice) -> "Split":
        """Return the images `rows`, without reading any that are read on demand."""
        pixels = self.pixels.select(rows) if isinstance(self.pixels, LazyImages) else self.pixels[rows]
        return Split(pixels, self.labels[rows])


@dataclass(frozen=True)
class Dataset:
    """A dataset's metadata, which needs no download, and the functions that load its images.

    Attributes:
        name: The name in records and tables.
        shape: The shape of one image: channels, height, width.
        classes: The class names, in the order of their labels.
        test_size: The number of test images.
        eps: The default perturbation bound for each norm.
        pgd_steps: The number of steps of the standard PGD attack on this dataset.
        pgd_step: The step size of that attack, as a fraction of eps.
        load: Returns a split, and downloads it if necessary.
        find: Like `load`, but returns None instead of downloading. Omit it if `load` never downloads.
        is_custom: Set by the harness: whether this is a user's data, and not an unmodified plugin.
        label_map: Set by the harness if `classes` are a model's outputs: the label of each original class.
    """

    name: str
    shape: tuple[int, int, int]
    classes: tuple[str, ...]
    test_size: int
    eps: Mapping[str, float]
    pgd_steps: int
    pgd_step: float
    load: Callable[[SplitName], Split]
    find: Callable[[SplitName], Split | None] | None = None
    is_custom: bool = False
    label_map: tuple[int, ...] | None = None

    def load_test_subset(self, count: int, target_class: str | None = None) -> Split:
        """Return the first `count` test images, or as many as there are, that are not of `target_class`.

        A source that is sorted by class is interleaved, so that its first images cover all classes. They are returned
        in the order of the source.
        """
        excluded_label = None if target_class is None else self.classes.index(target_class)
        subset = self.load("test").first(count, excluded_label)
        return subset.select(subset.pixels.indices.argsort()) if isinstance(subset.pixels, LazyImages) else subset

    def restore_labels(self, labels: Tensor) -> Tensor:
        """Return `labels` as they were before `label_map` was applied."""
        if self.label_map is None:
            return labels
        sorted_labels, original_labels = torch.tensor(self.label_map).sort()
        return original_labels[torch.searchsorted(sorted_labels, labels)]

    def hash_split(self, split: Split) -> str:
        """Hash the pixels of `split` in chunks, and its original labels, so that all models get the same hash."""
        pixels, labels = split.pixels, self.restore_labels(split.labels)
        digest = hashlib.sha256(f"labels {labels.dtype} {tuple(labels.shape)}".encode())
        digest.update(labels.contiguous().numpy(force=True).data)
        digest.update(f"pixels {pixels[:1].dtype} {tuple(pixels.shape)}".encode())
        for chunk in pixels.split(compute_chunk_size(pixels.shape[1:])):
            digest.update(chunk.contiguous().numpy(force=True).data)
        return digest.hexdigest()


def _reject_load(split: SplitName) -> Split:
    raise BenchError(f"cannot load the {split} split: the batch was built without dataset=")


UNSPECIFIED_DATASET = Dataset("unspecified", (0, 0, 0), (), 0, {}, 0, 0.0, _reject_load)
"""The dataset of a `Batch` that an attack builds for itself. A batch from the harness has the real one."""
