"""Reads the arrays of an `.npz` file one slice at a time."""

import shutil
import struct
import tempfile
import weakref
import zipfile
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from bench.storage.arrays import Array
from bench.utils.errors import check_usage

LOCAL_HEADER = struct.Struct("<26x2H")
"""The header of a zip member, which ends in the lengths of the name and the extra field that follow it."""
READ_SIZE = 2**20


class StoredArray:
    """An array in an `.npz` file. Each access maps it anew, so that the pages of earlier accesses are released.

    A compressed array has no random access, so it is extracted to a temporary file.

    Attributes:
        shape: The shape of the array.
        dtype: Its data type.
    """

    def __init__(self, path: Path, name: str) -> None:
        """Open the array `name` of the file `path`, and verify its checksum."""
        self._file: Path | IO[bytes] = path.absolute()
        with zipfile.ZipFile(path) as archive, archive.open(f"{name}.npy") as member:
            read_header = npy.read_array_header_1_0 if npy.read_magic(member) == (1, 0) else npy.read_array_header_2_0
            self.shape, self._is_fortran, self.dtype = read_header(member)
            check_usage(not self.dtype.hasobject, f"{name} must be an array of numbers or strings, got pickled objects")
            info = archive.getinfo(f"{name}.npy")
            if info.compress_type == zipfile.ZIP_STORED:
                self._offset = _find_member_offset(path, info) + member.tell()
                while member.read(READ_SIZE):
                    pass
            else:
                self._file, self._offset = tempfile.TemporaryFile(), 0  # noqa: SIM115
                weakref.finalize(self, self._file.close)
                shutil.copyfileobj(member, self._file)
                self._file.flush()

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: int | slice) -> Array:
        return np.array(self.map_file()[rows])

    def map_file(self) -> Array:
        """Return the array as a read-only memory map, whose pages the system can evict."""
        return np.memmap(self._file, self.dtype, "r", self._offset, self.shape, "F" if self._is_fortran else "C")


def _find_member_offset(path: Path, info: zipfile.ZipInfo) -> int:
    """Return the position in the zip file `path` of the content of the member `info`."""
    with path.open("rb") as file:
        file.seek(info.header_offset)
        lengths: tuple[int, ...] = LOCAL_HEADER.unpack(file.read(LOCAL_HEADER.size))
    return info.header_offset + LOCAL_HEADER.size + sum(lengths)


def list_array_names(path: Path) -> list[str]:
    """Return the names of the arrays in the `.npz` file at `path`."""
    with zipfile.ZipFile(path) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
