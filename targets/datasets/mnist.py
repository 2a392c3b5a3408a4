"""MNIST (LeCun, Cortes and Burges; CC BY-SA 3.0), from its official files. The test split is bundled in the package."""

import gzip
from functools import lru_cache
from pathlib import Path

from bench.core.dataset import Dataset, Split, SplitName
from bench.utils.downloads import download_file, read_verified_file
from bench.utils.files import get_data_directory

from .idx_files import FILE_NAMES, iterate_candidate_paths, parse_split

MIRRORS = ("https://ossci-datasets.s3.amazonaws.com/mnist/", "https://storage.googleapis.com/cvdf-datasets/mnist/")
BUNDLED_DIRECTORY = Path(__file__).with_name("data")
SUBDIRECTORIES = ("", "MNIST/raw", "MNIST", "mnist")

# The checksums of each archive, and of the file inside it.
CHECKSUMS = {
    "train-images-idx3-ubyte": (
        "sha256:440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
        "sha256:ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
    ),
    "train-labels-idx1-ubyte": (
        "sha256:3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
        "sha256:65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
    ),
    "t10k-images-idx3-ubyte": (
        "sha256:8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
        "sha256:0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
    ),
    "t10k-labels-idx1-ubyte": (
        "sha256:f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
        "sha256:ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
    ),
}


@lru_cache(maxsize=len(CHECKSUMS))
def _decompress_archive(content: bytes) -> bytes:
    """Decompress `content`, once: a run on a user's model loads the test split four times."""
    return gzip.decompress(content)


def _read_local_file(name: str) -> bytes | None:
    """Return the decompressed file `name` from the package or the data directory, or None if neither has it."""
    archive_checksum, content_checksum = CHECKSUMS[name]
    directories = [BUNDLED_DIRECTORY, *(get_data_directory() / subdirectory for subdirectory in SUBDIRECTORIES)]
    for path in iterate_candidate_paths(directories, name):  # A browser may decompress a file and keep its suffix.
        if content := read_verified_file(path, content_checksum):
            return content
        if content := read_verified_file(path, archive_checksum):
            return _decompress_archive(content)
    return None


def _download_content(name: str) -> bytes:
    archive = download_file(f"{name}.gz", CHECKSUMS[name][0], [f"{url}{name}.gz" for url in MIRRORS])
    return gzip.decompress(archive.read_bytes())


def _find_split(split: SplitName) -> Split | None:
    images, labels = map(_read_local_file, FILE_NAMES[split])
    if images is None or labels is None:
        return None
    return parse_split(images, labels)


def _load_split(split: SplitName) -> Split:
    images, labels = (_read_local_file(name) or _download_content(name) for name in FILE_NAMES[split])
    return parse_split(images, labels)


MNIST = Dataset(
    name="mnist",
    shape=(1, 28, 28),
    classes=tuple("0123456789"),
    test_size=10_000,
    eps={"linf": 0.3, "l2": 2.0, "l1": 10.0, "l0": 12.0},
    pgd_steps=100,
    pgd_step=1 / 40,
    load=_load_split,
    find=_find_split,
)
"""Handwritten digits, 28x28 grayscale."""
