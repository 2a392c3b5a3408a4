"""Loads a classifier from a `.pt2` file that `torch.export.save` wrote."""

import io
import json
import logging
import pickle
import zipfile
from copy import deepcopy
from pathlib import Path
from typing import Any, Self, override

import torch
from torch import Tensor, nn
from torch.export.passes import move_to_device_pass

from bench.models.outputs import Outputs, call_in_batches
from bench.utils.errors import check_usage, wrap_user_errors
from bench.utils.files import ensure_file_exists

logger = logging.getLogger(__name__)


MAX_FILE_BYTES = 8_000_000_000


class ExportedModel(nn.Module):
    """An exported program that accepts any batch size, whatever sizes it was exported for.

    Attributes:
        content: The bytes of the `.pt2` file.
        device: The device of the program.
        program: The loaded program.
        min_batch_size: The smallest batch that `program` accepts. Smaller batches are padded.
        max_batch_size: The largest batch that `program` accepts, or None if unlimited. Larger batches are split.
    """

    def __init__(self, content: bytes, device: torch.device) -> None:
        """Load the program in `content` onto `device`."""
        super().__init__()
        program = move_to_device_pass(torch.export.load(io.BytesIO(content)), device)
        inputs = [node for node in program.graph.nodes if node.name in program.graph_signature.user_inputs]
        check_usage(len(inputs) == 1, f"the program must take 1 input (the images), got {len(inputs)}")
        self.content, self.device, self.program = content, device, program.module()
        batch_size = inputs[0].meta["val"].shape[0]
        self.min_batch_size: int
        self.max_batch_size: int | None
        if isinstance(batch_size, int):
            self.min_batch_size = self.max_batch_size = batch_size
        else:
            limits = program.range_constraints[batch_size.node.expr]
            self.min_batch_size = max(2, int(limits.lower))
            self.max_batch_size = int(limits.upper) if limits.upper.is_Integer else None

    def __reduce__(self) -> Any:
        """Pickle the file's bytes, because a program cannot be pickled."""
        return _restore_model, (self.content, self.device)

    def __deepcopy__(self, memo: dict[int, Any]) -> "ExportedModel":
        copy = object.__new__(ExportedModel)
        vars(copy).update(deepcopy(vars(self), memo))
        return copy

    @override
    def to(self, *args: Any, **kwargs: Any) -> Any:
        # The graph hard-codes its device, so moving the program means loading it again.
        if args and isinstance(args[0], torch.device) and args[0] != self.device:
            return _restore_model(self.content, args[0])
        return super().to(*args, **kwargs)

    @override
    def train(self, mode: bool = True) -> Self:
        # An exported program keeps the mode that it was exported in.
        self.training = mode
        return self

    @override
    def forward(self, images: Tensor) -> Tensor | Outputs:
        return call_in_batches(self.program, images.contiguous(), self.min_batch_size, self.max_batch_size)


def load_exported_model(path: Path, device: torch.device) -> nn.Module:
    """Load the `.pt2` file at `path` onto `device`.

    Raises:
        UsageError: If the file is missing, too large or invalid, or if loading it would execute code.
    """
    ensure_file_exists(path)
    file_size = path.stat().st_size
    check_usage(
        file_size <= MAX_FILE_BYTES, f"{path} has {file_size:,} bytes, but the limit is {MAX_FILE_BYTES:,} bytes"
    )
    content = path.read_bytes()
    unsafe_member = wrap_user_errors(
        lambda: _find_unsafe_member(content), f"{path} is not a file from torch.export.save"
    )
    check_usage(
        unsafe_member is None, f"{path} contains pickled or compiled code ({unsafe_member}), which bench does not run"
    )
    model = wrap_user_errors(lambda: ExportedModel(content, device), f"cannot load {path}")
    if model.min_batch_size == model.max_batch_size:
        logger.warning(
            "%s accepts only batches of %s; an export with dynamic_shapes is faster.", path.name, model.max_batch_size
        )
    return model


def _restore_model(content: bytes, device: torch.device) -> ExportedModel:
    return ExportedModel(content, device).float().eval().requires_grad_(False)


def _find_unsafe_member(content: bytes) -> str | None:
    """Return the name of the first archive member that `torch.export.load` would execute, or None."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        for member in archive.infolist():
            name = member.filename.partition("/")[2] or member.filename
            if any(marker in name for marker in ("aotinductor", "custom_obj", "opaque_obj")):
                return name
            if name.endswith("_config.json"):
                if any(entry["use_pickle"] for entry in json.loads(archive.read(member))["config"].values()):
                    return name
            elif member.file_size and (name.endswith(".pt") or name.startswith(("serialized_s", "serialized_c"))):
                try:
                    torch.load(io.BytesIO(archive.read(member)), "cpu", weights_only=True)
                except pickle.UnpicklingError:
                    return name
    return None
