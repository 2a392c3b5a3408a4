"""Fashion-MNIST (Xiao, Rasul and Vollgraf; MIT license), from its official files."""

import gzip
from dataclasses import replace

from bench.core.dataset import Split, SplitName
from bench.utils.downloads import download_file, read_verified_file
from bench.utils.files import ensure_writable_directory, get_data_directory

from .idx_files import FILE_NAMES, iterate_candidate_paths, parse_split
from .mnist import MNIST

MIRRORS = ("http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",)
DOWNLOAD_SUBDIRECTORY = "FashionMNIST/raw"
"""torchvision's directory. The files have the same names as MNIST's."""
SUBDIRECTORIES = (DOWNLOAD_SUBDIRECTORY, "FashionMNIST", "fashion-mnist", "")
ARCHIVE_CHECKSUMS = {
    "train-images-idx3-ubyte": "md5:8d4fb7e6c68d591d4c3dfef9ec88bf0d",
    "train-labels-idx1-ubyte": "md5:25c81989df183df01b3e8a0aad5dffbe",
    "t10k-images-idx3-ubyte": "md5:bef4ecab320f06d8554ea6380940ec79",
    "t10k-labels-idx1-ubyte": "md5:bb300cfdad3c16e7a12a480ee83cd310",
}
CLASSES = ("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot")


def _read_local_file(name: str) -> bytes | None:
    """Return the decompressed file `name` from the data directory, or None if it does not have its archive."""
    for path in iterate_candidate_paths([get_data_directory() / directory for directory in SUBDIRECTORIES], name):
        if content := read_verified_file(path, ARCHIVE_CHECKSUMS[name]):
            return gzip.decompress(content)
    return None


def _download_content(name: str) -> bytes:
    ensure_writable_directory(get_data_directory() / DOWNLOAD_SUBDIRECTORY)
    urls = [f"{url}{name}.gz" for url in MIRRORS]
    archive = download_file(f"{DOWNLOAD_SUBDIRECTORY}/{name}.gz", ARCHIVE_CHECKSUMS[name], urls)
    return gzip.decompress(archive.read_bytes())


def _find_split(split: SplitName) -> Split | None:
    images, labels = map(_read_local_file, FILE_NAMES[split])
    return None if images is None or labels is None else parse_split(images, labels)


def _load_split(split: SplitName) -> Split:
    return parse_split(*(_read_local_file(name) or _download_content(name) for name in FILE_NAMES[split]))


FASHION_MNIST = replace(
    MNIST, name="fashion-mnist", classes=CLASSES, eps={"linf": 0.1, "l2": 1.0}, load=_load_split, find=_find_split
)
"""Articles of clothing, 28x28 grayscale."""
