"""Reads the archives of CIFAR-10 and CIFAR-100, unpacked or not."""

import pickle
import tarfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from bench.core.dataset import Split
from bench.utils.downloads import download_file, matches_checksum, read_verified_file
from bench.utils.files import get_data_directory

IMAGE_SHAPE = (3, 32, 32)


def parse_pickle(content: bytes, label_key: str = "labels") -> tuple[Tensor, Tensor]:
    """Return the flat pixels and the labels under `label_key` of a pickled batch, whose checksum has matched."""
    batch = pickle.loads(content, encoding="latin1")
    return torch.from_numpy(np.array(batch["data"])), torch.tensor(batch[label_key])


@dataclass(frozen=True)
class ArchiveFormat:
    """One of the formats in which the authors publish the data. Nothing is parsed until its checksum has matched.

    Attributes:
        archive: The file name of the archive.
        archive_checksum: The checksum of the archive.
        member_template: The path of a batch in the archive, with `{}` for its name.
        checksums: The checksum of each batch, by name.
        parse: Converts the content of a batch to flat pixels and labels.
    """

    archive: str
    archive_checksum: str
    member_template: str
    checksums: Mapping[str, str]
    parse: Callable[[bytes], tuple[Tensor, Tensor]]

    def find_batches(self, directory: Path, names: Sequence[str]) -> list[bytes]:
        """Return the batches `names`, unpacked or from the archive, or [] unless `directory` has them all."""
        paths = {name: directory / self.member_template.format(name) for name in names}
        contents = [read_verified_file(path, self.checksums[name]) for name, path in paths.items()]
        batches = [content for content in contents if content is not None]
        if len(batches) == len(names):
            return batches
        archive = directory / self.archive
        if archive.is_file() and matches_checksum(archive.read_bytes(), self.archive_checksum):
            return self.extract_batches(archive, names)
        return []

    def extract_batches(self, archive: Path, names: Sequence[str]) -> list[bytes]:
        """Return the batches `names` from `archive`, which is read once and not unpacked to disk."""
        member_names = [self.member_template.format(name) for name in names]
        contents = {}
        with tarfile.open(archive) as tar:
            for member in tar:
                file = tar.extractfile(member)
                if file is not None and member.name in member_names:
                    contents[member.name] = file.read()
        return [contents[name] for name in member_names]

    def find_split(self, names: Sequence[str]) -> Split | None:
        """Return the batches `names` as a split, or None unless the data directory has them all."""
        batches = self.find_batches(get_data_directory(), names)
        return self._parse_split(batches) if batches else None

    def download_split(self, names: Sequence[str], mirrors: Sequence[str]) -> Split:
        """Download the archive from one of `mirrors`, and return its batches `names` as a split."""
        archive = download_file(self.archive, self.archive_checksum, [url + self.archive for url in mirrors])
        return self._parse_split(self.extract_batches(archive, names))

    def _parse_split(self, batches: Sequence[bytes]) -> Split:
        pixels, labels = zip(*map(self.parse, batches), strict=True)
        return Split(torch.cat(pixels).view(-1, *IMAGE_SHAPE), torch.cat(labels).long())
