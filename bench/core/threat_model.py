"""The interface of a plugin's own threat model."""

import math
import re
from collections.abc import Callable
from typing import Any, Self

from torch import Tensor

from bench.utils.errors import BenchError, check_range, check_usage

RESERVED_NAMES = ("linf", "l2", "l1", "l0", "unrestricted")


class ThreatModel(str):
    """A threat model that is defined by a distance between real images and their perturbed versions.

    It is equal to its name, so it stands wherever the name of a norm does: in `Attack.threats` and in `Batch.norm`.

    Attributes:
        distance: Maps perturbed images and their clean images, both NCHW in [0, 1], to one distance for each pair.
            Infinity marks an image that no eps allows.
        eps: The default bound. A dataset's own default under this name takes precedence.
        max_eps: The largest bound that `distance` supports.
    """

    distance: Callable[[Tensor, Tensor], Tensor]
    eps: float
    max_eps: float

    def __new__(
        cls, name: str, distance: Callable[[Tensor, Tensor], Tensor], eps: float, max_eps: float = math.inf
    ) -> Self:
        """Create the threat model `name`, which consists of lowercase letters, digits and hyphens."""
        check_usage(
            re.fullmatch(r"[a-z][a-z0-9-]*", name) is not None and name not in RESERVED_NAMES,
            f"a threat model's name must match [a-z][a-z0-9-]* and not be one of {RESERVED_NAMES}, got {name!r}",
        )
        check_range("eps", eps, at_least=0, at_most=max_eps)
        threat_model = super().__new__(cls, name)
        threat_model.distance, threat_model.eps, threat_model.max_eps = distance, float(eps), max_eps
        return threat_model

    def __getnewargs__(self) -> tuple[Any, ...]:
        return str(self), self.distance, self.eps, self.max_eps

    def compute_distance(self, images: Tensor, clean_images: Tensor) -> Tensor:
        """Call `distance` on copies of the images. A result that is NaN or negative becomes infinite.

        Raises:
            BenchError: If `distance` does not return one value for each image.
        """
        if len(images) == 0:
            return images.new_zeros(0)
        distances: object = self.distance(images.clone(), clean_images.clone())
        if not isinstance(distances, Tensor) or distances.shape != (len(images),):
            actual = tuple(distances.shape) if isinstance(distances, Tensor) else type(distances).__name__
            raise BenchError(f"the distance of {self} must return a tensor of shape ({len(images)},), got {actual}")
        return distances.detach().to(images).where(distances.to(images.device) >= 0, math.inf)
