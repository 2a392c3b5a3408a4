"""Keeps the clean images that a run on a user's dataset attacked, so that the run never needs its source again."""

import zipfile
from functools import cache
from pathlib import Path
from uuid import uuid4

import numpy as np
import torch
from numpy.lib import format as npy

from bench.core.dataset import Dataset, Split, SplitName
from bench.core.lazy_images import LazyImages, compute_chunk_size
from bench.data import adaptation
from bench.data.npz import StoredArray
from bench.plugins import registry
from bench.storage.records import CustomDataset, Record
from bench.storage.run_directory import RunDirectory, get_snapshot_path
from bench.utils.errors import BenchError, describe_exception
from bench.utils.files import ensure_writable_directory, write_atomically


def store_snapshot(output_directory: Path, dataset: Dataset, test: Split) -> Split:
    """Write `test`, a subset of `dataset`, to `output_directory`, and return a split that reads that copy.

    Each image is decoded once, and a source that changes during the run does not affect the run.
    """
    partial_path = get_snapshot_path(output_directory, "").with_name(f".{uuid4().hex}.partial")
    ensure_writable_directory(partial_path.parent)
    original = Split(test.pixels, dataset.restore_labels(test.labels))
    try:
        if not _write_split(partial_path, original, torch.uint8):
            _write_split(partial_path, original, torch.float32)
        path = get_snapshot_path(output_directory, dataset.hash_split(Split(_open_pixels(partial_path), test.labels)))
        partial_path.replace(path)
    finally:
        partial_path.unlink(missing_ok=True)
    return Split(_open_pixels(path), test.labels)


def _write_split(path: Path, split: Split, dtype: torch.dtype) -> bool:
    """Write `split` in chunks, with pixels of `dtype`. Return False if an image has more bits than `dtype`."""
    pixels = split.pixels
    with write_atomically(path) as file, zipfile.ZipFile(file, "w") as archive:
        with archive.open("labels.npy", "w", force_zip64=True) as member:
            np.save(member, split.labels.numpy())
        with archive.open("pixels.npy", "w", force_zip64=True) as member:
            header = npy.header_data_from_array_1_0(torch.empty(0, dtype=dtype).numpy())
            npy.write_array_header_1_0(member, header | {"shape": tuple(pixels.shape)})
            for chunk in pixels.split(compute_chunk_size(pixels.shape[1:])):
                if not torch.can_cast(chunk.dtype, dtype):
                    return False
                member.write(chunk.to(dtype).numpy().tobytes())
    return True


def _open_pixels(path: Path) -> LazyImages:
    array = StoredArray(path, "pixels")
    return LazyImages(lambda index: torch.from_numpy(array[index]), torch.arange(len(array)), array.shape[1:])


def describe_dataset(dataset: Dataset) -> CustomDataset | None:
    """Return the metadata that a record stores for `dataset`, or None if its name identifies it."""
    if not dataset.is_custom:
        return None
    return CustomDataset(dataset.shape, dataset.classes, dataset.label_map, dataset.test_size, dict(dataset.eps))


def load_run_dataset(run: RunDirectory, record: Record) -> Dataset:
    """Return the dataset of a stored run. For a user's dataset, its test split has only the images of that run."""
    metadata = record.custom_dataset
    if metadata is None:
        plugin: Dataset = registry.load_plugin("datasets", record.dataset)
        return plugin

    @cache
    def load_split(split: SplitName) -> Split:
        digest = record.digests["data"]
        if split != "test" or digest is None:
            raise BenchError(f"the run {record.run_id} has no copy of the {split} images of {record.dataset}")
        path = get_snapshot_path(run.output_directory, digest)
        try:
            return Split(_open_pixels(path), torch.from_numpy(StoredArray(path, "labels")[:]))
        except (EOFError, KeyError, OSError, ValueError, zipfile.BadZipFile) as error:
            raise BenchError(
                f"cannot read the clean images of {record.run_id} from {path} ({describe_exception(error)}); "
                "repeat its `bench run` command to restore them"
            ) from error

    def find_split(split: SplitName) -> Split | None:
        return load_split(split) if split == "test" else None

    dataset = Dataset(
        name=record.dataset,
        shape=metadata.shape,
        classes=metadata.classes,
        test_size=metadata.test_size,
        eps=metadata.eps,
        pgd_steps=0,
        pgd_step=0,
        load=load_split,
        find=find_split,
        is_custom=True,
    )
    return adaptation.map_labels(dataset, metadata.label_map)
