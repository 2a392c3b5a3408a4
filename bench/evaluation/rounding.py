"""Rounds a run's images to 8 bits, and counts the successes that this loses."""

import json
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

from bench import kit
from bench.core.attack import NORMS, Batch
from bench.core.dataset import Dataset
from bench.evaluation import scoring
from bench.storage import arrays
from bench.storage.records import Record
from bench.storage.run_directory import RunDirectory
from bench.utils.files import write_json
from bench.utils.seeding import use_seed

CHUNK_SIZE = 32
LEVEL_TOLERANCE = 1e-3
"""The float32 error, in 8-bit levels, within which a pixel value is taken to be a level."""


def round_images(images: Tensor, batch: Batch | None) -> Tensor:
    """Round `images` to the nearest of 256 levels, or toward the clean images where that would leave a norm ball.

    Args:
        images: NCHW images in [0, 1].
        batch: Their clean images and threat model, or None to round to the nearest level in any case.
    """
    levels = 255 * images
    nearest = levels.round() / 255
    if batch is None or batch.norm not in NORMS:  # Only under a norm does rounding inward never add distance.
        return nearest
    was_valid, is_valid = (scoring.enforce_threat_model(batch, x, minimizes=False)[1] for x in (images, nearest))
    inward = torch.where(
        images > batch.clean_images, (levels + LEVEL_TOLERANCE).floor(), (levels - LEVEL_TOLERANCE).ceil()
    )
    return torch.where(kit.expand_per_image(was_valid & ~is_valid), inward.abs() / 255, nearest)


def iterate_chunks(
    run: RunDirectory, record: Record, dataset: Dataset | None
) -> Iterator[tuple[slice, Tensor, Batch | None]]:
    """Yield the indices, the stored images and the batch of each chunk. A batch needs a bounded run and `dataset`."""
    labels, targets = map(torch.from_numpy, arrays.read_arrays(run.arrays_path, "labels", "targets"))
    test = None
    if dataset is not None and not record.is_unrestricted:
        test = dataset.load_test_subset(record.samples, record.target_class)
    for index, images in enumerate(arrays.iterate_images(run.arrays_path, CHUNK_SIZE)):
        indices, batch = slice(index * CHUNK_SIZE, (index + 1) * CHUNK_SIZE), None
        if dataset is not None and test is not None:
            batch = Batch(
                images=test.take(indices)[0],
                labels=labels[indices],
                targets=targets[indices] if record.goal == "targeted" else None,
                eps=record.eps,
                norm=record.threat,  # type: ignore[arg-type]
                dataset=dataset,
            )
        yield indices, torch.from_numpy(images), batch


def count_lost_successes(
    run: RunDirectory, record: Record, dataset: Dataset, model: nn.Module, device: torch.device
) -> int:
    """Return the number of successes of a bounded run that `model` on `device` does not confirm after `round_images`.

    Only the images that rounding changes are classified.
    """
    successes = torch.from_numpy(arrays.read_arrays(run.arrays_path, "success")[0])

    def meets_goal(images: Tensor, batch: Batch) -> Tensor:
        with use_seed(device, record.seed, "rounding"):
            predictions = scoring.predict_classes(model, images.to(device)).cpu()
        return predictions != batch.labels if batch.targets is None else predictions == batch.targets

    lost_count = 0
    for indices, images, batch in iterate_chunks(run, record, dataset):
        assert batch is not None
        rounded = round_images(images, batch)
        is_changed = successes[indices] & (255 * (rounded - images).abs().flatten(1).amax(1) > LEVEL_TOLERANCE)
        if not is_changed.any():
            continue
        is_lost = ~meets_goal(rounded[is_changed], batch[is_changed])
        if record.eot is not None:  # At the same draw, so that only rounding makes a difference.
            is_lost &= meets_goal(images[is_changed], batch[is_changed])
        lost_count += int(is_lost.sum())
    return lost_count


def _get_count_path(run: RunDirectory) -> Path:
    return run.path / "rounding.json"


def read_lost_count(run: RunDirectory) -> int | None:
    """Return the count that `store_lost_count` stored, or None if there is none or it is corrupt."""
    try:
        return int(json.loads(_get_count_path(run).read_bytes())["lost_successes"])
    except (KeyError, OSError, TypeError, ValueError):
        return None


def store_lost_count(
    run: RunDirectory, record: Record, dataset: Dataset, model: nn.Module, device: torch.device
) -> None:
    """Store the result of `count_lost_successes` unless it is stored, so that an export needs no user's model."""
    if read_lost_count(run) is None:
        lost_count = count_lost_successes(run, record, dataset, model, device)
        write_json(_get_count_path(run), {"lost_successes": lost_count})
