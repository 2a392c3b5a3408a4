"""Reads the files of `torch.save`, in the zip format and in the one before PyTorch 1.6, without running pickled code.

`torch.load(weights_only=True)` rejects the older format, and common metadata in either. `torch.load` with a custom
`pickle_module` is no safe substitute: depending on the version, it runs TorchScript archives, and it writes a patch
file for a pickled module. So this module parses both containers itself.
"""

import io
import pickle
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bench.utils.errors import UsageError, describe_exception

ZIP_SIGNATURE = b"PK\x03\x04"
LEGACY_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C


class Placeholder:
    """Replaces a metadata object, such as a NumPy scalar or a `Namespace`, and discards its arguments and state."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass

    def __setitem__(self, key: Any, value: Any) -> None:
        pass

    def append(self, item: Any) -> None:
        """Discard an item of a pickled sequence."""


def _rebuild_tensor(storage: Tensor, offset: int, size: Sequence[int], stride: Sequence[int], *state: Any) -> Tensor:
    """Return a bounds-checked view of `storage`. `state` is `requires_grad`, the hooks, and optional view flags."""
    if any(state[2:]):
        raise pickle.UnpicklingError("conjugate and negative views are not supported")
    return torch.as_strided(storage, size, stride, offset)


# No entry may import, look up an attribute or unpickle, as `getattr` and `torch.storage._load_from_bytes` do.
_CONSTRUCTORS: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": OrderedDict,
    "collections.defaultdict": lambda *factory: {},
    "torch._utils._rebuild_tensor": _rebuild_tensor,
    "torch._utils._rebuild_tensor_v2": _rebuild_tensor,
    "torch._utils._rebuild_parameter": lambda tensor, *state: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *state: tensor,
}
_STORAGE_DTYPES = {
    "torch.BFloat16Storage": torch.bfloat16,
    "torch.BoolStorage": torch.bool,
    "torch.ByteStorage": torch.uint8,
    "torch.CharStorage": torch.int8,
    "torch.ComplexDoubleStorage": torch.complex128,
    "torch.ComplexFloatStorage": torch.complex64,
    "torch.DoubleStorage": torch.float64,
    "torch.FloatStorage": torch.float32,
    "torch.HalfStorage": torch.float16,
    "torch.IntStorage": torch.int32,
    "torch.LongStorage": torch.int64,
    "torch.ShortStorage": torch.int16,
}
_METADATA_GLOBALS = frozenset(
    f"{module}.{name}"
    for modules, names in {
        "_codecs": "encode",
        "argparse": "Namespace",
        "builtins __builtin__": "bytearray bytes complex dict float frozenset int list long range set slice xrange",
        "collections": "Counter deque",
        "datetime": "date datetime timedelta timezone",
        "easydict": "EasyDict",
        "lightning.fabric.utilities.data lightning_fabric.utilities.data": "AttributeDict",
        "pytorch_lightning.utilities.parsing": "AttributeDict",
        "numpy": "dtype ndarray",
        "numpy.core.multiarray numpy._core.multiarray": "_reconstruct scalar",
        "numpy.core.numeric numpy._core.numeric": "_frombuffer",
        "pathlib pathlib._local": "Path PosixPath PurePosixPath PureWindowsPath WindowsPath",
        "torch": "Size device bfloat16 float16 float32 float64",
        "types": "SimpleNamespace",
    }.items()
    for module in modules.split()
    for name in names.split()
)


class _AllowListUnpickler(pickle.Unpickler):
    """Resolves only the globals in this module's tables, and imports nothing."""

    def __init__(self, file: io.BytesIO, load_storage: Callable[..., Tensor] | None = None) -> None:
        super().__init__(file, encoding="latin1")  # Python 2 pickles hold NumPy data in `str`.
        self._load_storage = load_storage

    def find_class(self, module: str, name: str) -> Any:
        qualified_name = f"{module}.{name}"
        if qualified_name in _CONSTRUCTORS:
            # A pickle can set attributes on what it resolves, so it gets a disposable wrapper.
            return partial(_CONSTRUCTORS[qualified_name])
        if qualified_name in _METADATA_GLOBALS:
            return Placeholder
        dtype = _STORAGE_DTYPES.get(qualified_name.replace("torch.cuda.", "torch."))
        if dtype is not None:
            return dtype
        raise UsageError(
            f"it holds pickled objects that are not on the allow-list ({qualified_name!r}); "
            "save the model's state_dict() alone"
        )

    def persistent_load(self, persistent_id: Any) -> Tensor:
        if self._load_storage is None or persistent_id[0] != "storage":
            raise pickle.UnpicklingError("a persistent id does not refer to a storage")
        _, dtype, key, _device, *layout = persistent_id
        return self._load_storage(dtype, key, *layout)


def read_checkpoint(content: bytes) -> Any:
    """Deserialize a file that `torch.save` wrote, with its tensors on the CPU.

    Args:
        content: The bytes of the file.

    Returns:
        The saved object. Allow-listed metadata objects in it may be replaced by a `Placeholder`.

    Raises:
        UsageError: If the file is corrupt, is not a checkpoint, or names a global outside the allow-list.
    """
    try:
        return _read_zip(content) if content.startswith(ZIP_SIGNATURE) else _read_legacy(content)
    except UsageError:
        raise
    except Exception as error:  # Unpickling corrupt data can raise any exception type.
        raise UsageError(f"it is not a checkpoint, or is corrupt ({describe_exception(error)})") from error


def _read_zip(content: bytes) -> Any:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        root = archive.namelist()[0].partition("/")[0]
        if f"{root}/constants.pkl" in archive.namelist():
            raise UsageError("it is a TorchScript archive, which holds code; save the model's state_dict() alone")
        # torch's own allow-list also covers sparse and quantized tensors, and `add_safe_globals`.
        with suppress(pickle.UnpicklingError), warnings.catch_warnings(action="ignore"):
            return torch.load(io.BytesIO(content), "cpu", weights_only=True)
        if f"{root}/byteorder" in archive.namelist() and archive.read(f"{root}/byteorder") != b"little":
            raise ValueError("its byte order is not little-endian")
        buffers: dict[str, bytearray] = {}

        def load_storage(dtype: torch.dtype, key: str, element_count: int) -> Tensor:
            if key not in buffers:
                buffers[key] = bytearray(archive.read(f"{root}/data/{key}"))
            return _view_buffer(buffers[key], dtype)

        return _AllowListUnpickler(io.BytesIO(archive.read(f"{root}/data.pkl")), load_storage).load()


def _read_legacy(content: bytes) -> Any:
    """Read five pickles (magic number, version, platform, object, storage keys), and then each storage's data."""
    file = io.BytesIO(content)
    if _AllowListUnpickler(file).load() != LEGACY_MAGIC_NUMBER:
        raise ValueError("it does not start with the magic number of torch.save")
    for _ in range(2):
        _AllowListUnpickler(file).load()
    buffers: dict[str, bytearray] = {}
    remaining_bytes = len(content)

    def load_storage(dtype: torch.dtype, key: str, element_count: int, view: Any = None) -> Tensor:
        nonlocal remaining_bytes
        if key not in buffers:
            byte_count = int(element_count) * int(dtype.itemsize)
            remaining_bytes -= byte_count
            if remaining_bytes < 0:
                raise ValueError(f"its storages exceed its size of {len(content):,} bytes")
            buffers[key] = bytearray(byte_count)
        view_offset = view[1] if view else 0
        return _view_buffer(buffers[key], dtype, view_offset)

    checkpoint = _AllowListUnpickler(file, load_storage).load()
    keys = _AllowListUnpickler(file).load()
    if sorted(keys) != sorted(buffers):
        raise ValueError("its storage keys do not match its tensors")
    for key in keys:
        file.seek(8, io.SEEK_CUR)  # Skip the element count, which the persistent id also gives.
        if file.readinto(buffers[key]) != len(buffers[key]):
            raise ValueError(f"storage {key} is truncated")
    return checkpoint


def _view_buffer(buffer: bytearray, dtype: torch.dtype, element_offset: int = 0) -> Tensor:
    """Return a flat tensor that shares the memory of `buffer`."""
    if not buffer:
        return torch.empty(0, dtype=dtype, device="cpu")
    return torch.frombuffer(buffer, dtype=dtype, offset=element_offset * dtype.itemsize)
