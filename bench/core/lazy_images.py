"""Images that are read on demand, so that a dataset need not fit in memory."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

CHUNK_VALUE_COUNT = 32 * 3 * 224 * 224
"""The number of pixel values that are held at a time when images are streamed."""
MAX_RESIDENT_VALUE_COUNT = 2**28
"""The number of pixel values up to which `LazyImages.to` returns a tensor."""


def compute_chunk_size(image_shape: Sequence[int], max_value_count: int = CHUNK_VALUE_COUNT) -> int:
    """Return the number of images of `image_shape` that have at most `max_value_count` values, or at least 1."""
    return max(1, max_value_count // math.prod(image_shape))


@dataclass(frozen=True, eq=False)
class LazyImages:
    """A sequence of images. Indexing it with a slice, indices or a mask reads them, and returns a new NCHW tensor.

    Attributes:
        read_image: Returns the CHW image at an index of the source: uint8, or float32 in [0, 255].
        indices: The index in the source of each image.
        image_shape: The shape of one image.
        device: The device of the returned tensors. None selects the CPU.
    """

    read_image: Callable[[int], Tensor]
    indices: Tensor
    image_shape: tuple[int, ...]
    device: torch.device | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of a tensor of all images."""
        return len(self), *self.image_shape

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, rows: Tensor | slice | int) -> Tensor:
        indices = self.indices[rows.cpu() if isinstance(rows, Tensor) else rows]
        if indices.ndim == 0:
            return self.read_image(int(indices)).to(self.device)
        images = [self.read_image(index) for index in indices.tolist()]
        pixels = torch.stack(images) if images else torch.empty(0, *self.image_shape, dtype=torch.uint8)
        return pixels.to(self.device)

    def select(self, rows: Tensor | slice) -> "LazyImages":
        """Return the images `rows`, without reading them."""
        return replace(self, indices=self.indices[rows.cpu() if isinstance(rows, Tensor) else rows])

    def split(self, size: int) -> Iterator[Tensor]:
        """Yield the images in chunks of at most `size`."""
        return (self[start : start + size] for start in range(0, len(self), size))

    def to(self, device: torch.device) -> "Tensor | LazyImages":
        """Return the images on `device`: as a tensor if they are few enough, and else still unread."""
        images = replace(self, device=device)
        return images[:] if math.prod(self.shape) <= MAX_RESIDENT_VALUE_COUNT else images
