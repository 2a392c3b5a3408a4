"""Reads a TensorFlow checkpoint without TensorFlow. Its index is a LevelDB table of protocol buffers."""

import io
import math
from collections.abc import Iterator
from typing import IO, NamedTuple

import numpy as np
import torch
from torch import Tensor

MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
FOOTER_SIZE = 48
FLOAT32 = 1
"""TensorFlow's code for the dtype."""

_VARINT, _LENGTH_DELIMITED, _FIXED32 = 0, 2, 5
"""Wire types of protocol buffers."""


class Entry(NamedTuple):
    """The index entry of one variable.

    Attributes:
        dtype: TensorFlow's code for the dtype.
        shape: The shape.
        offset: The position in the data file, in bytes.
        size: The length in bytes.
        checksum: The masked CRC-32C of the bytes.
    """

    dtype: int
    shape: tuple[int, ...]
    offset: int
    size: int
    checksum: int


def _read_bytes(stream: IO[bytes], count: int) -> bytes:
    content = stream.read(count)
    if len(content) != count:
        raise ValueError(f"the checkpoint's index is truncated: expected {count} bytes, got {len(content)}")
    return content


def _read_varint(stream: IO[bytes]) -> int:
    value = 0
    for shift in range(0, 70, 7):
        (byte,) = _read_bytes(stream, 1)
        value |= (byte & 127) << shift
        if byte < 128:
            break
    return value


def _iterate_fields(message: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield each field's number and content. An integer is given as little-endian bytes, whatever its wire type."""
    stream = io.BytesIO(message)
    while stream.tell() < len(message):
        field_number, wire_type = divmod(_read_varint(stream), 8)
        if wire_type == _VARINT:
            yield field_number, _read_varint(stream).to_bytes(9, "little")
        elif wire_type == _LENGTH_DELIMITED:
            yield field_number, _read_bytes(stream, _read_varint(stream))
        else:
            yield field_number, _read_bytes(stream, 4 if wire_type == _FIXED32 else 8)


def _get_field(message: bytes, field_number: int) -> bytes:
    return dict(_iterate_fields(message)).get(field_number, b"")


def _get_integer(message: bytes, field_number: int) -> int:
    return int.from_bytes(_get_field(message, field_number), "little")


def _iterate_block(table: bytes, handle: IO[bytes]) -> Iterator[tuple[bytes, bytes]]:
    """Yield the keys and values of the block whose offset and size are next in `handle`."""
    start = _read_varint(handle)
    end = start + _read_varint(handle)
    if table[end : end + 1] != b"\0":
        raise ValueError("the checkpoint's index is compressed or corrupt")
    restart_count = int.from_bytes(table[end - 4 : end], "little")
    entries_size = end - start - 4 * (1 + restart_count)
    stream, key = io.BytesIO(table[start:end]), b""
    while stream.tell() < entries_size:
        prefix_size, suffix_size, value_size = (_read_varint(stream) for _ in range(3))
        key = key[:prefix_size] + _read_bytes(stream, suffix_size)
        yield key, _read_bytes(stream, value_size)


def _parse_entry(message: bytes) -> Entry:
    axes = [axis for field_number, axis in _iterate_fields(_get_field(message, 2)) if field_number == 2]
    return Entry(
        dtype=_get_integer(message, 1),
        shape=tuple(_get_integer(axis, 1) for axis in axes),
        offset=_get_integer(message, 4),
        size=_get_integer(message, 5),
        checksum=_get_integer(message, 6),
    )


def read_index(table: bytes) -> dict[str, Entry]:
    """Parse the content of an `.index` file, and return the entry of each variable by name.

    Raises:
        ValueError: If `table` is corrupt or compressed, or the checkpoint is sharded or big-endian.
    """
    if len(table) < FOOTER_SIZE or not table.endswith(MAGIC):
        raise ValueError("this is not the index of a TensorFlow checkpoint")
    footer = io.BytesIO(table[-FOOTER_SIZE:])
    for _ in range(2):  # Skip the offset and size of the metaindex block, which checkpoints leave empty.
        _read_varint(footer)
    messages: dict[bytes, bytes] = {}
    for _, handle in _iterate_block(table, footer):
        messages.update(_iterate_block(table, io.BytesIO(handle)))
    header = messages.pop(b"", b"")
    shard_count, is_big_endian = _get_integer(header, 1), _get_integer(header, 2)
    if shard_count != 1:
        raise ValueError(f"the checkpoint must have 1 shard, got {shard_count}")
    if is_big_endian:
        raise ValueError("the checkpoint must be little-endian, got big-endian")
    return {key.decode(): _parse_entry(message) for key, message in messages.items()}


def read_tensor(entry: Entry, data: bytes) -> Tensor:
    """Return the variable of `entry` from `data`, the content of the checkpoint's data file.

    Raises:
        ValueError: If the variable is not float32, or its size does not match its shape or `data`.
    """
    if entry.dtype != FLOAT32:
        raise ValueError(f"a variable's dtype must be {FLOAT32} (float32), got {entry.dtype}")
    element_count = math.prod(entry.shape)
    if entry.size != 4 * element_count:
        raise ValueError(f"a variable of shape {entry.shape} must have {4 * element_count} bytes, got {entry.size}")
    end = entry.offset + entry.size
    if end > len(data):
        raise ValueError(f"the data file is truncated: expected at least {end:,} bytes, got {len(data):,}")
    return torch.tensor(np.frombuffer(data, "<f4", element_count, entry.offset)).view(entry.shape)
