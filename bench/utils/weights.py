"""Trained networks on disk: a safetensors file in half precision, and a JSON card with its recipe and metrics."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor, nn

from bench.utils.checkpoints import read_checkpoint
from bench.utils.errors import wrap_user_errors
from bench.utils.files import ensure_file_exists, write_atomically, write_json
from bench.utils.state_dicts import select_state_dict


def convert_to_half(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return `tensors` with the floating-point ones converted to float16."""
    return {name: tensor.half() if tensor.is_floating_point() else tensor for name, tensor in tensors.items()}


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    """Write `tensors` and `metadata` to a safetensors file, atomically."""
    # safetensors rejects tensors that share memory.
    copies = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    with write_atomically(path) as file:
        file.write(safetensors.torch.save(copies, metadata))


def save_with_card(path: Path, tensors: Mapping[str, Tensor], card: Mapping[str, Any]) -> None:
    """Write `tensors` to `path`, and the model card to the `.json` file beside it."""
    write_tensors(path, tensors)
    write_json(path.with_suffix(".json"), card)


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Read a safetensors file onto the CPU."""
    return safetensors.torch.load(path.read_bytes())


def load_into[Network: nn.Module](network: Network, path: Path | str, *, key: str | None = None) -> Network:
    """Load weights, strictly, from a safetensors file or a checkpoint of `torch.save`. No pickled code is run.

    Args:
        network: The module to load the weights into.
        path: The file. A checkpoint may be in the zip format or in the format before PyTorch 1.6.
        key: The dotted path of the weights in the file, such as `"state_dict_ema"`. It is needed only if the file
            holds several sets of weights for `network`, or extra entries beside them.

    Returns:
        `network`.

    Raises:
        UsageError: If the file is missing, corrupt or unsafe, if `key` is needed or unknown, or if the weights do not
            match `network`.
    """
    file = ensure_file_exists(Path(path).expanduser())

    def read_state_dict() -> Mapping[str, Any]:
        checkpoint = read_tensors(file) if file.suffix == ".safetensors" else read_checkpoint(file.read_bytes())
        return select_state_dict(checkpoint, network.state_dict().keys(), key)

    state_dict = wrap_user_errors(read_state_dict, f"cannot read the weights in {file}")
    wrap_user_errors(lambda: network.load_state_dict(state_dict), f"the weights in {file} do not match the network")
    return network


def read_card(path: Path) -> dict[str, Any]:
    """Read the model card of the weights at `path`."""
    return dict(json.loads(path.with_suffix(".json").read_bytes()))
