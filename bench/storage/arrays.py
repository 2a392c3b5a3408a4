"""A run's arrays on disk. Images are written and read in chunks, so memory use is independent of the run's size."""

import hashlib
import logging
import math
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from bench.utils.files import write_atomically

logger = logging.getLogger(__name__)

Array = NDArray[Any]

OUTCOME_NAMES = ("labels", "targets", "predictions", "clean_predictions", "success", "violation", "distance")
"""The names of the per-image arrays other than `images`."""
HASH_CHUNK_SIZE = 32


def write_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    """Write `arrays` atomically to the `.npz` file at `path`."""
    with write_atomically(path) as file:
        np.savez(file, **arrays)


def read_arrays(path: Path, *names: str) -> list[Array]:
    """Return the arrays `names` of the `.npz` file at `path`, in that order."""
    with np.load(path) as arrays:
        return [arrays[name] for name in names]


def check_intact(path: Path) -> bool:
    """Return whether the `.npz` file at `path` is complete and passes its checksums. If not, log a warning."""
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.namelist() and archive.testzip() is None:
                return True
    except (zipfile.BadZipFile, EOFError, NotImplementedError, OSError, ValueError):
        pass
    logger.warning("%s is %s; computing it again.", path, "truncated or corrupt" if path.exists() else "missing")
    return False


def contains_arrays(path: Path, expected: Mapping[str, Any]) -> bool:
    """Return whether the `.npz` file at `path` has each array of `expected`. NaN equals NaN."""
    with np.load(path) as actual:
        return all(
            name in actual and np.array_equal(actual[name], array, equal_nan=True) for name, array in expected.items()
        )


def starts_with_shard(path: Path, shard: Mapping[str, Any]) -> bool:
    """Return whether the images and the outcomes in the file `path` start with those of `shard`."""
    expected = [shard[name] for name in ("images", *OUTCOME_NAMES)]
    row_count = len(expected[0])
    actual = [next(iterate_images(path, row_count)), *read_arrays(path, *OUTCOME_NAMES)]
    return all(
        np.array_equal(actual_array[:row_count], expected_array, equal_nan=True)
        for actual_array, expected_array in zip(actual, expected, strict=True)
    )


def hash_arrays(path: Path) -> str:
    """Hash the images and the outcomes in the `.npz` file at `path`."""
    digest = hashlib.sha256()
    for array in chain(read_arrays(path, *OUTCOME_NAMES), iterate_images(path, HASH_CHUNK_SIZE)):
        digest.update(array.tobytes())
    return digest.hexdigest()


def concatenate_shards(shards: Sequence[Path], path: Path, rows: int) -> None:
    """Concatenate each array of `shards` along its first axis, and omit scalars.

    Args:
        shards: The shards' `.npz` files, in order.
        path: The `.npz` file to write.
        rows: The total number of images in `shards`.
    """
    with np.load(shards[0]) as first_shard, write_atomically(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in first_shard.items():
            if array.ndim == 0:
                continue
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                header = npy.header_data_from_array_1_0(array) | {"shape": (rows, *array.shape[1:])}
                npy.write_array_header_1_0(member, header)
                for shard in shards:
                    member.write(read_arrays(shard, name)[0].tobytes())


def iterate_images(path: Path, size: int) -> Iterator[Array]:
    """Yield the images of the `.npz` file at `path` in chunks of at most `size` images."""
    with zipfile.ZipFile(path) as archive, archive.open("images.npy") as member:
        npy.read_magic(member)
        (_, *shape), _, dtype = npy.read_array_header_1_0(member)
        while content := member.read(size * math.prod(shape) * dtype.itemsize):
            yield np.frombuffer(content, dtype).reshape(-1, *shape).copy()
