"""Builds the module that a value of `--target` denotes."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

from bench.models import pretrained
from bench.models.callables import CallableModel
from bench.models.onnx_files import load_onnx_model
from bench.plugins import file_loader, registry, specs
from bench.utils.errors import check_usage, wrap_user_errors
from bench.utils.seeding import use_seed

WEIGHT_FILE_SUFFIXES = (".pt", ".pth", ".th", ".ckpt", ".safetensors", ".zip")
HUB_LOADERS: dict[str, Callable[[str], nn.Module]] = {
    "timm": pretrained.load_timm_model,
    "hf": pretrained.load_transformers_model,
}

type TargetInput = str | Path | Callable[[Tensor], object]
type ModelSource = Callable[..., object] | Path | None
"""The function or the `.pt2` file that a model came from, if any."""


def build_model(target: TargetInput, dataset_name: str, device: torch.device) -> tuple[str, nn.Module, ModelSource]:
    """Return the name of `target`, its module and the module's source. The module is neither copied nor validated.

    Args:
        target: A spec, the path of a model file, a module, or any other callable from images to logits.
        dataset_name: The dataset under which a registered name is looked up.
        device: The device for an exported program.

    Raises:
        UsageError: If `target` does not denote a model, or if the model cannot be built.
    """
    if not isinstance(target, str | Path):
        name = getattr(target, "__name__", type(target).__name__).strip("<>")
        return name, _convert_to_module(target, "target must be a name,"), None
    text = str(target).strip()
    prefix, _, member = text.partition(":")
    if prefix in HUB_LOADERS and prefix not in registry.list_entry_points("targets", dataset_name):
        check_usage(bool(member.strip()), f"target must be {prefix}:NAME, got {text!r}")
        with use_seed(torch.device("cpu"), "target"):
            return text, wrap_user_errors(lambda: HUB_LOADERS[prefix](member.strip()), f"cannot load {text}"), None
    if specs.is_path(text):
        path = Path(text).expanduser()
        if path.suffix.lower() == ".pt2":
            from bench.models import exported

            return path.name, exported.load_exported_model(path, device), path
        if path.suffix.lower() == ".onnx":
            return path.name, load_onnx_model(path), None
        check_usage(
            path.suffix.lower() not in WEIGHT_FILE_SUFFIXES,
            f"{path.name} contains no network that bench can build: pass FILE.py:FUNCTION, which builds it and calls "
            "bench.load_into(network, path), a .pt2 file from torch.export, or an .onnx file",
        )
    if prefix == "robustbench":
        check_usage(
            dataset_name == "cifar10" or not registry.is_built_in_plugin("datasets", dataset_name),
            f"dataset must be cifar10 or your own images of its classes for {text}, got {dataset_name!r}",
        )
        name, model, factory = _call_factory(text.replace(":", "/", 1), "cifar10")
        return name.replace("/", ":", 1), model, factory
    return _call_factory(text, dataset_name)


def _call_factory(text: str, dataset_name: str) -> tuple[str, nn.Module, ModelSource]:
    spec = specs.parse_spec(text)
    if spec.file:
        name, factory = f"{Path(spec.file).name}:{spec.name}", file_loader.load_from_file(spec.file, spec.name)
    else:
        name, factory = spec.name, registry.load_plugin("targets", spec.name, dataset_name)
    check_usage(
        callable(factory) and not isinstance(factory, nn.Module),
        f"{name} must be a function that returns a model, got {type(factory).__name__}",
    )
    arguments = specs.convert_arguments(factory, spec)
    with use_seed(torch.device("cpu"), "target"):
        model = wrap_user_errors(lambda: factory(**arguments), f"the target {name} could not be built")
    return specs.format_spec(name, arguments), _convert_to_module(model, f"{name} must return"), factory


def _convert_to_module(model: object, requirement: str) -> nn.Module:
    """Wrap `model` unless it is a module. `requirement` starts the message of the error for any other value."""
    if isinstance(model, nn.Module):
        return model
    actual = f"the class {model.__name__}" if isinstance(model, type) else type(model).__name__
    check_usage(
        callable(model) and not isinstance(model, type),
        f"{requirement} a torch.nn.Module or a function from images to logits, got {actual}",
    )
    return CallableModel(model)  # type: ignore[arg-type]
