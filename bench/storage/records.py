"""The schema of `record.json`. pydantic validates each class on construction."""

import math
from base64 import b64decode, b64encode
from dataclasses import field
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import ConfigDict, Field, PositiveInt
from pydantic.dataclasses import dataclass

FORMAT = 5
"""The current format version. Earlier formats lack some of the fields that have a default of None."""

PairCounts = list[list[int]]
"""An image count for each source class (row) and target or predicted class (column)."""

MAX_PAIR_CLASS_COUNT = 32
"""A record has `PairCounts` only up to this number of classes, as their size is quadratic in it."""

DrawCounts = Annotated[list[int], Field(min_length=2)]
"""An image count for each scoring draw of a randomized target."""

_SCHEMA_CONFIG = ConfigDict(extra="forbid")


def pack_mask(mask: NDArray[np.bool_]) -> str:
    """Encode a mask as base64 with one bit per image, so that a paired comparison of runs reads only their records."""
    return b64encode(np.packbits(mask).tobytes()).decode()


def unpack_mask(packed: str, count: int) -> NDArray[np.bool_]:
    """Decode the output of `pack_mask` into a mask of `count` elements."""
    return np.unpackbits(np.frombuffer(b64decode(packed), np.uint8), count=count).view(np.bool_)


@dataclass(frozen=True, config=_SCHEMA_CONFIG)
class Diversity:
    """The diversity metrics of a run's first images, as `bench.diversity` defines them.

    Attributes:
        frechet_distance: The Frechet distance to real images, in percent of their total feature variance.
        coverage: The percentage of real images that have one of the run's images nearby.
        near_duplicates: The percentage of images that have a near-duplicate in the run.
        training_distance: The median l2 distance to the nearest training image. None without the training split.
        training_copies: The percentage of near-duplicates of training images. None without the training split.
        distinct_valid_rate: The percentage of valid successes, without near-duplicates. None before format 5.
    """

    frechet_distance: float
    coverage: float
    near_duplicates: float
    training_distance: float | None
    training_copies: float | None
    distinct_valid_rate: float | None = None


@dataclass(frozen=True, config=_SCHEMA_CONFIG)
class Acceptance:
    """The rates that a judge has measured on itself, in percent.

    Attributes:
        real_acceptance: The real test images that it assigns to their class.
        outlier_acceptance: The images of no class that it assigns to any class.
    """

    real_acceptance: float
    outlier_acceptance: float


@dataclass(frozen=True, config=_SCHEMA_CONFIG)
class JudgeResult:
    """One judge's counts for a run.

    Attributes:
        digest: The hash of the judge.
        accepted: The number of images that the judge assigns to their source class.
        successes: The number of accepted images that are also successes.
        pair_successes: `successes` by class pair.
        diversity: The diversity metrics, or None if the run is too small or the judge has no reference.
        outcomes: The packed mask of the accepted successes.
        acceptance: The judge's own rates, if it has measured them.
    """

    digest: str
    accepted: int
    successes: int
    pair_successes: PairCounts | None = None
    diversity: Diversity | None = None
    outcomes: str | None = None
    acceptance: Acceptance | None = None


@dataclass(frozen=True, config=_SCHEMA_CONFIG)
class CustomDataset:
    """The metadata of a user's dataset, as the target of a run saw it.

    Attributes:
        shape: The shape of one image: channels, height, width.
        classes: The name of each output of the target. Stored labels and predictions are indices of these.
        label_map: The output of each of the dataset's own classes, or None if its labels are output indices.
        test_size: The number of test images, of which the run attacked `samples`.
        eps: The default perturbation bound for each norm.
    """

    shape: tuple[int, int, int]
    classes: tuple[str, ...]
    label_map: tuple[int, ...] | None
    test_size: int
    eps: dict[str, float]


@dataclass(frozen=True, config=_SCHEMA_CONFIG)
class Record:
    """The content of `record.json`. Results are image counts, from which `analysis.rows` derives rates.

    A field that is not listed here holds the CSV column of the same name.

    Attributes:
        created: The time at which the run finished, in ISO 8601 format.
        digests: The hashes of the run's inputs, by name.
        versions: The versions of Python and of the packages used, by name.
        fit: The metadata of the attack's fit, or None if the attack has no fit.
        successes: The number of successful images.
        clean_errors: The number of images that are misclassified without an attack, if known.
        forward_passes: None, like `backward_passes` and `attack_seconds`, if the images were generated elsewhere.
        pair_samples: The attempts by class pair.
        pair_successes: The successes by class pair.
        outcomes: The packed mask of the successes.
        clean_outcomes: The packed mask of the images that are classified correctly without an attack.
        minimizes: Whether the attack minimizes distance.
        draw_successes: With `eot`, the successes at each draw. The other counts use one draw for each image.
        draw_clean_errors: With `eot`, the clean errors at each draw, if known.
        batch_size: The number of images in a shard. None before format 5.
        custom_dataset: The metadata of a user's dataset. None if `dataset` names a registered one.
        verdicts: The result of each judge, by name.
    """

    run_id: str
    created: str
    dataset: str
    target: str
    attack: str
    label: str
    settings: str
    backend: str
    family: str
    access: str
    threat: str
    eps: float | None
    goal: str
    samples: PositiveInt
    seed: int
    device: str
    digests: dict[str, str | None]
    versions: dict[str, str]
    fit: dict[str, Any] | None
    successes: int
    violations: int
    clean_errors: int | None
    median_distance: float | None
    forward_passes: int | None
    backward_passes: int | None
    attack_seconds: float | None
    target_class: str | None = None
    pair_samples: PairCounts | None = None
    pair_successes: PairCounts | None = None
    warning: str | None = None
    max_passes: int | None = None
    eot: int | None = None
    repairs: str | None = None
    outcomes: str | None = None
    clean_outcomes: str | None = None
    minimizes: bool | None = None
    draw_successes: DrawCounts | None = None
    draw_clean_errors: DrawCounts | None = None
    batch_size: PositiveInt | None = None
    custom_dataset: CustomDataset | None = None
    verdicts: dict[str, JudgeResult] = field(default_factory=dict)

    @property
    def is_unrestricted(self) -> bool:
        """Whether the attack generated its images, under no bound."""
        return self.threat == "unrestricted"

    @property
    def epsilon(self) -> float:
        """`eps`, or infinity under the unrestricted threat model."""
        return math.inf if self.eps is None else self.eps

    def __post_init__(self) -> None:
        """Check that each count is from 0 to `samples`."""
        counts = {"successes": self.successes, "violations": self.violations, "clean_errors": self.clean_errors}
        for name in ("draw_successes", "draw_clean_errors"):
            counts |= {f"{name}.{index}": count for index, count in enumerate(getattr(self, name) or ())}
        for judge, result in self.verdicts.items():
            counts[f"verdicts.{judge}.accepted"] = result.accepted
            counts[f"verdicts.{judge}.successes"] = result.successes
        for name, count in counts.items():
            if count is not None and not 0 <= count <= self.samples:
                raise ValueError(f"{name} must be >= 0 and <= {self.samples}, got {count}")
