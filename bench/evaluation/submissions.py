"""Imports and exports `attack.npy`, the format of MadryLab's challenges: one image per test image, in order."""

import hashlib
import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, override

import numpy as np
import torch
from numpy.lib import format as npy
from torch import Tensor, nn

from bench import kit
from bench.analysis.provenance import FILE_BACKEND
from bench.core.attack import NORMS, Attack, Batch, Threat
from bench.core.dataset import Dataset
from bench.core.lazy_images import compute_chunk_size
from bench.core.threat_model import ThreatModel
from bench.data import adaptation
from bench.evaluation.scoring import is_within_epsilon
from bench.evaluation.threat_models import load_recorded_threat_model
from bench.plugins.specs import format_number
from bench.storage import arrays
from bench.storage.records import Record
from bench.utils.errors import UsageError, check_usage
from bench.utils.files import ensure_file_exists
from bench.utils.hashing import Asset, Digest

logger = logging.getLogger(__name__)


CHALLENGE_TOLERANCE = 1e-4
"""The margin that the challenges allow beyond eps and beyond the pixel range, on the scale of their files."""
HALF_LEVEL = 0.5 / 255
DETECTION_SAMPLE_COUNT = 200
"""The maximum number of images from which the layout and the scale of a file are detected."""


def _get_challenge_scale(dataset: Dataset) -> int:
    """Return the maximum pixel value in a challenge's file: 1 for grayscale images, and 255 for color images."""
    return 1 if dataset.shape[0] == 1 else 255


def _project_images(images: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
    """Return `images` projected into the threat model, and a broadcastable mask of those that the challenge accepts."""
    projected = images.clamp(0, 1) if isinstance(batch.norm, ThreatModel) else kit.project(images, batch)
    tolerance = CHALLENGE_TOLERANCE / _get_challenge_scale(batch.dataset)
    return projected, kit.expand_per_image(kit.compute_distance(images, projected, "linf") <= tolerance)


def write_submission(
    path: Path, record: Record, dataset: Dataset, chunks: Iterable[tuple[Tensor, Batch | None]]
) -> None:
    """Write the images of a run as float32: grayscale flattened in [0, 1], and color as NHWC in [0, 255].

    Args:
        path: The `.npy` file to write.
        record: The record of a bounded run.
        dataset: Its dataset.
        chunks: Its images in order, each chunk with the batch of its clean images.
    """
    scale, (channels, height, width) = _get_challenge_scale(dataset), dataset.shape
    shape = (record.samples, height * width) if scale == 1 else (record.samples, height, width, channels)
    threat = load_recorded_threat_model(record.threat)
    with path.open("wb") as file:
        npy.write_array_header_1_0(file, npy.header_data_from_array_1_0(np.empty(0, np.float32)) | {"shape": shape})
        for images, batch in chunks:
            assert batch is not None
            batch = replace(batch, norm=threat)
            distances = kit.compute_distance(images, batch.clean_images, batch.norm)
            is_failure = ~is_within_epsilon(distances, record.epsilon)  # Of a minimum-distance attack.
            images[is_failure] = batch.clean_images[is_failure]
            # Scoring allows more rounding error than the CIFAR-10 challenge.
            projected, is_accepted = _project_images(images, batch)
            file.write((scale * images.where(is_accepted, projected)).permute(0, 2, 3, 1).numpy().tobytes())
    challenge_settings = dataset.test_size, "linf", dataset.eps["linf"]
    if not dataset.is_custom and (record.samples, record.threat, record.eps) != challenge_settings:
        requirement = f"all {dataset.test_size:,} images at linf {format_number(dataset.eps['linf'])}"
        logger.warning("The challenge itself accepts only %s.", requirement)


class SubmissionImages:
    """The images of a `.npy` file. Indexing it reads them, as NCHW float32 in [0, 1].

    Attributes:
        digest: The result that `hash_tensors` has for the tensor `images` of all images.
    """

    def __init__(self, path: Path, convert: Callable[[Tensor], Tensor], scale: int) -> None:
        """Read the file `path`, whose values `convert` puts in the NCHW layout, and whose maximum value is `scale`."""
        self._path, self._convert, self._scale = path.absolute(), convert, scale
        shape = (len(self), *self[:1].shape[1:])
        chunk_size, digest = compute_chunk_size(shape[1:]), hashlib.sha256(f"images {torch.float32} {shape}".encode())
        for start in range(0, len(self), chunk_size):
            digest.update(self[start : start + chunk_size].numpy().data)
        self.digest = Digest(digest.hexdigest())

    def __len__(self) -> int:
        return len(npy.open_memmap(self._path, "r"))

    def __getitem__(self, rows: Tensor | slice) -> Tensor:
        # Each access maps the file anew, so that the pages of earlier accesses are released.
        array = npy.open_memmap(self._path, "r")[rows.numpy() if isinstance(rows, Tensor) else rows]
        return (self._convert(torch.from_numpy(np.array(array, np.float32, order="C"))) / self._scale).contiguous()

    def __repr__(self) -> str:
        """Identify the content, because the run id hashes the repr of each attribute of an attack."""
        return f"SubmissionImages({self.digest})"

    def __reduce__(self) -> Any:
        """Pickle as a tensor, because a worker may have no access to the file."""
        return torch.as_tensor, (self[:],)


class SubmissionAttack(Attack):
    """Returns images that were computed elsewhere, at an unknown cost.

    Attributes:
        name: The name of the file, under which the run is recorded.
        images: The file's images, NCHW in [0, 1].
        digest: Their hash.
    """

    backend = FILE_BACKEND
    access = "none"
    threats = NORMS
    has_cost = False
    in_pieces = True

    def __init__(self, name: str, images: SubmissionImages, threat: Threat = "linf") -> None:
        """Store the `images` of the file `name`, which are scored under `threat`."""
        self.name, self.images, self.digest = name, images, images.digest
        if threat not in self.threats:
            object.__setattr__(self, "threats", (threat,))

    @override
    def get_default_name(self) -> str:
        return self.name

    @override
    def assets(self, dataset: Dataset) -> Sequence[Asset]:
        return [self.digest]

    @override
    def run(self, model: nn.Module, batch: Batch) -> Tensor:
        assert batch.positions is not None
        images = self.images[batch.positions.cpu()].to(batch.clean_images)
        # The challenge's tolerance applies, not that of scoring, which counts NaN as a violation.
        projected, is_accepted = _project_images(images, batch)
        return projected.where(is_accepted, torch.nan)


def read_submission(path: Path, dataset: Dataset, norm: Threat, eps: float) -> SubmissionImages:
    """Read a `.npy` file in the layout and scale that put most of its images within `eps` of the test images.

    Args:
        path: The file.
        dataset: The dataset whose first test images were perturbed.
        norm: The norm of the threat model.
        eps: The perturbation bound.

    Returns:
        The images, which are read on demand.

    Raises:
        UsageError: If the file is invalid, or if not exactly one combination of layout and scale matches.
    """
    array, dataset = _open_array(path, dataset)
    channels, height, width = dataset.shape
    converters: dict[str, Callable[[Tensor], Tensor]] = {}
    if channels == 1 or array.shape[1:] != (height, width, channels):
        converters["NCHW"] = lambda values: values.view(-1, *dataset.shape)
    if channels > 1 and array.shape[1:] != dataset.shape:
        converters["NHWC"] = lambda values: values.view(-1, height, width, channels).permute(0, 3, 1, 2)
    scales = (1, 255) if array.dtype.kind == "f" else (255,)
    sample_count = min(DETECTION_SAMPLE_COUNT, compute_chunk_size(dataset.shape))
    sample_values = torch.from_numpy(np.array(array[:sample_count], np.float32, order="C"))
    clean_images = dataset.load_test_subset(len(array)).take(slice(len(sample_values)))[0]
    median_distances = {}
    for layout, convert in converters.items():
        for scale in scales:
            images = convert(sample_values) / scale
            if norm == "l0":
                images = images.where((images - clean_images).abs() > HALF_LEVEL, clean_images)
            distances = kit.compute_distance(images, clean_images, norm)
            median_distances[layout, scale] = distances.nan_to_num(torch.inf).median()

    # Rounding to 8 bits may move each pixel half a level beyond eps. Detection allows that, but scoring does not.
    tolerance = CHALLENGE_TOLERANCE
    if norm in ("linf", "l2", "l1"):
        tolerance += kit.compute_distance(clean_images[:1], clean_images[:1] + HALF_LEVEL, norm).item()
    matches = [encoding for encoding, distance in median_distances.items() if distance <= eps + tolerance]
    check_usage(
        bool(matches),
        f"{path} is not within {norm} {format_number(eps)} of the first {len(array):,} {dataset.name} test images: "
        f"the median distance is at least {min(median_distances.values()):.3g}. Check their order, --eps and --norm",
    )
    description = " or as ".join(f"{layout} in [0, {scale}]" for layout, scale in matches)
    check_usage(
        len(matches) == 1,
        f"{path} is ambiguous at this eps: it can be read as {description}. Save it as NCHW in [0, 1]",
    )
    logger.info("Reading %s as %s.", path.name, description)
    layout, scale = matches[0]
    return SubmissionImages(path, converters[layout], scale)


def _open_array(path: Path, dataset: Dataset) -> tuple[arrays.Array, Dataset]:
    """Memory-map the file and check its shape and dtype, so that an invalid file of any size is rejected unread.

    Returns:
        The array, and `dataset`, which gets the file's number of channels if it is a user's.
    """
    ensure_file_exists(path)
    try:
        array = npy.open_memmap(path, "r")
    except (ValueError, EOFError) as error:
        is_pickled = "Python objects" in str(error)
        cause = "it contains pickled objects" if is_pickled else "it has another file format, or is truncated"
        raise UsageError(f"{path} is not a numeric array from numpy.save: {cause}") from error
    dataset = adaptation.match_channels(dataset, array.shape[1:])
    channels, height, width = dataset.shape
    shapes = [(channels * height * width,), dataset.shape, (height, width, channels)]
    if channels == 1:
        shapes.append((height, width))
    expected = " or ".join(f"(N, {', '.join(map(str, shape))})" for shape in shapes)
    check_usage(array.shape[1:] in shapes, f"{path} has shape {array.shape}, but {dataset.name} images are {expected}")
    check_usage(
        0 < len(array) <= dataset.test_size, f"{path} has {len(array):,} images, expected 1 to {dataset.test_size:,}"
    )
    check_usage(array.dtype.kind in "fiu", f"{path} has dtype {array.dtype}, expected floats or integers")
    return array, dataset
