"""CIFAR-10 (Krizhevsky, Nair and Hinton), from its official binary or Python files, unpacked or not."""

import torch
from torch import Tensor

from bench.core.dataset import Dataset, Split, SplitName

from .cifar_archives import ArchiveFormat, parse_pickle

MIRRORS = ("https://www.cs.toronto.edu/~kriz/",)
BATCH_NAMES = {"train": [f"data_batch_{number}" for number in range(1, 6)], "test": ["test_batch"]}


def _parse_binary(content: bytes) -> tuple[Tensor, Tensor]:
    records = torch.frombuffer(bytearray(content), dtype=torch.uint8).view(-1, 3073)
    return records[:, 1:], records[:, 0]


BINARY = ArchiveFormat(
    "cifar-10-binary.tar.gz",
    "sha256:c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
    "cifar-10-batches-bin/{}.bin",
    {
        "data_batch_1": "sha1:aadd24acce27caa71bf4b10992e9e7b2d74c2540",
        "data_batch_2": "sha1:c0ba65cce70568cd57b4e03e9ac8d2a5367c1795",
        "data_batch_3": "sha1:1dd00a74ab1d17a6e7d73e185b69dbf31242f295",
        "data_batch_4": "sha1:aab85764eb3584312d3c7f65fd2fd016e36a258e",
        "data_batch_5": "sha1:26e2849e66a845b7f1e4614ae70f4889ae604628",
        "test_batch": "sha1:67eb016db431130d61cd03c7ad570b013799c88c",
    },
    _parse_binary,
)
PYTHON = ArchiveFormat(
    "cifar-10-python.tar.gz",
    "sha256:6d958be074577803d12ecdefd02955f39262c83c16fe9348329d7fe0b5c001ce",
    "cifar-10-batches-py/{}",
    {
        "data_batch_1": "md5:c99cafc152244af753f735de768cd75f",
        "data_batch_2": "md5:d4bba439e000b95fd0a9bffe97cbabec",
        "data_batch_3": "md5:54ebc095f3ab1f0389bbae665268c751",
        "data_batch_4": "md5:634d18415352ddfa80567beed471001a",
        "data_batch_5": "md5:482c414d41f54cd18b22e5b47cb7c3cb",
        "test_batch": "md5:40351d587109b95175f43aff81a1287e",
    },
    parse_pickle,
)


def _find_split(split: SplitName) -> Split | None:
    return BINARY.find_split(BATCH_NAMES[split]) or PYTHON.find_split(BATCH_NAMES[split])


def _load_split(split: SplitName) -> Split:
    return _find_split(split) or BINARY.download_split(BATCH_NAMES[split], MIRRORS)


CIFAR10 = Dataset(
    name="cifar10",
    shape=(3, 32, 32),
    classes=("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"),
    test_size=10_000,
    eps={"linf": 8 / 255, "l2": 0.5, "l1": 12.0, "l0": 10.0},
    pgd_steps=20,
    pgd_step=1 / 8,
    load=_load_split,
    find=_find_split,
)
"""Photographs of animals and vehicles, 32x32 color."""
