"""Hashes of what determines a result: values, tensors, files and code."""

import ast
import dis
import functools
import hashlib
import importlib.util
import inspect
import json
import pkgutil
import site
import sys
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import CodeType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_SITE_DIRECTORIES = [Path(directory).resolve() for directory in (*site.getsitepackages(), site.getusersitepackages())]
_LARGE_PACKAGES = ("timm", "transformers")
"""Libraries of which only the files that define a layer are hashed, because those import hundreds of others."""


class Digest(str):
    """A precomputed hash that is used in place of an asset."""


class PinnedModule(nn.Module):
    """A frozen pretrained network, for which `hash_module` uses `digest` in place of its weights and code.

    Args:
        digest: A hash of everything that determines the outputs, such as the revision and the input size.
    """

    def __init__(self, digest: str) -> None:
        super().__init__()
        self.digest = digest


Asset = Path | nn.Module | type | Digest


def hash_values(*values: Any) -> str:
    """Hash `values` by their JSON form. Arrays are hashed by content, and other objects by `repr`."""
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=_convert_for_json).encode()).hexdigest()


def _convert_for_json(value: Any) -> Any:
    """Convert `value` for JSON. An array's repr omits most elements, and a set's has no fixed order."""
    if isinstance(value, Tensor | np.ndarray):
        return hash_tensors({"": torch.as_tensor(value)})
    return sorted(map(repr, value)) if isinstance(value, set | frozenset) else repr(value)


def hash_tensors(tensors: Mapping[str, Tensor]) -> str:
    """Hash the names, dtypes, shapes and bytes of `tensors`, on any device."""
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        values = tensor.dequantize() if tensor.is_quantized else tensor.detach()
        digest.update(values.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def hash_module(module: nn.Module, *, verbatim: bool = False) -> str:
    """Hash a network's weights, and the code of its layers that are not torch's or bench's, as `hash_code` does.

    A `PinnedModule` in it contributes only its digest, so a library upgrade does not change the hash.
    """
    layer_types, pinned_digests = list_code_dependencies(module)
    pinned_prefixes = tuple(_find_pinned_modules(module))
    tensors = {name: tensor for name, tensor in module.state_dict().items() if not name.startswith(pinned_prefixes)}
    code_hash = hash_code(layer_types, ignore=("bench",), verbatim=verbatim)
    return hash_values(hash_tensors(tensors), code_hash, *pinned_digests)


def _find_pinned_modules(module: nn.Module) -> dict[str, PinnedModule]:
    """Return each `PinnedModule` in `module`, by the prefix of its parameter names."""
    layers = module.named_modules()
    return {f"{name}." if name else "": layer for name, layer in layers if isinstance(layer, PinnedModule)}


def list_code_dependencies(module: nn.Module) -> tuple[set[type], list[str]]:
    """Return the types of the layers of `module` that are outside any `PinnedModule`, and the digests of those."""
    pinned_modules = _find_pinned_modules(module)
    prefixes = tuple(pinned_modules)
    layer_types: set[type] = {
        type(layer) for name, layer in module.named_modules() if not f"{name}.".startswith(prefixes)
    }
    return layer_types, [layer.digest for layer in pinned_modules.values()]


def hash_weights(module: nn.Module) -> str:
    """Hash the parameters and buffers of `module`, and the packed weights and scales of its quantized layers."""
    tensors: dict[str, Tensor] = dict(module.named_parameters()) | dict(module.named_buffers())
    for name, layer in module.named_modules():
        if is_quantized_layer(layer):
            for key, value in layer.state_dict(prefix=f"{name}.").items():
                items = value if isinstance(value, tuple) else (value,)
                tensors |= {f"{key}.{index}": item for index, item in enumerate(items) if isinstance(item, Tensor)}
    return hash_tensors(tensors)


def is_quantized_layer(layer: nn.Module) -> bool:
    """Return whether `layer` is one of the integer layers of `torch.ao`, whose weights are not parameters."""
    if type(layer).__name__.endswith("FloatFunctional"):
        return False
    module_name = type(layer).__module__
    return module_name.startswith("torch.ao.nn.") and ".quantized." in module_name and ".reference" not in module_name


def hash_assets(assets: Iterable[Asset], *, verbatim: bool = False) -> str:
    """Hash `assets` in any order: a path by its bytes, and the code of a class or network as `hash_code` does."""
    return hash_values(sorted(_hash_asset(asset, verbatim) for asset in assets))


def _hash_asset(asset: Asset, verbatim: bool) -> str:
    if isinstance(asset, Path):
        return hashlib.sha256(asset.read_bytes()).hexdigest()
    if isinstance(asset, Digest):
        return asset
    if isinstance(asset, type):
        return hash_code([asset], verbatim=verbatim)
    return hash_module(asset, verbatim=verbatim)


@functools.lru_cache(maxsize=256)
def _hash_syntax(source: bytes) -> Digest:
    """Hash the syntax tree of the Python code `source`, without its docstrings."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        for name, children in ast.iter_fields(node):
            if isinstance(children, list):
                setattr(node, name, [child for child in children if not _is_inert_statement(child)])
    return Digest(hash_values(ast.dump(tree)))


def _is_inert_statement(node: object) -> bool:
    return isinstance(node, ast.Pass) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))


def hash_code(definitions: Iterable[Any], ignore: tuple[str, ...] = (), *, verbatim: bool = False) -> str:
    """Hash classes or functions: their files, the first-party files that those import, and the loaded bytecode.

    A class that is defined in a notebook has only the bytecode.

    Args:
        definitions: The classes or functions.
        ignore: The top-level packages to leave out.
        verbatim: Whether comments, docstrings and layout count, as they do in the hashes that 0.1.0 stored.
    """
    ignore = ("torch", *ignore, *sys.stdlib_module_names)
    files: set[Path] = set()
    bytecode_hashes: set[str] = set()
    for definition in definitions:
        for base in getattr(definition, "__mro__", [definition]):
            package = base.__module__.partition(".")[0]
            if package in ignore:
                continue
            module = sys.modules.get(base.__module__)
            file = getattr(module, "__file__", None)
            if file and Path(file).is_file():
                _collect_source_files(Path(file), getattr(module, "__package__", None), package, ignore, files)
            bytecode_hashes.add(hash_values(list(_iterate_bytecode(base, base.__module__, set(), verbatim))))
    assets: Iterable[Asset] = files if verbatim else [_hash_syntax(file.read_bytes()) for file in files]
    return hash_values(hash_assets(assets), sorted(bytecode_hashes))


def _collect_source_files(
    file: Path, parent: str | None, plugin_package: str, ignore: tuple[str, ...], files: set[Path]
) -> None:
    """Add `file`, which is in the package `parent`, and its transitive first-party imports to `files`."""
    if file in files or file.suffix != ".py":
        return
    files.add(file)
    if plugin_package in _LARGE_PACKAGES:
        return
    for name in _list_imported_names(file.read_bytes()):
        with suppress(ImportError, ValueError):  # a name inside a module, or an optional import that is absent
            name = importlib.util.resolve_name(name, parent)
            if not _is_first_party(name, plugin_package, ignore):
                continue
            spec = _find_module_spec(name)
            if spec and spec.origin:
                _collect_source_files(Path(spec.origin), spec.parent, plugin_package, ignore, files)


def _find_module_spec(name: str) -> ModuleSpec | None:
    """Return the spec of the module `name`. Unlike `find_spec`, this does not run a parent that is not yet imported."""
    parent = name.rpartition(".")[0]
    if not parent or parent in sys.modules:
        return importlib.util.find_spec(name)
    parent_spec = _find_module_spec(parent)
    finders = map(pkgutil.get_importer, (parent_spec and parent_spec.submodule_search_locations) or ())
    return next((spec for finder in finders if finder and (spec := finder.find_spec(name))), None)


def _iterate_imported_names(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = "." * node.level + (node.module or "")
            yield module
            yield from (f"{module}{'.' if node.module else ''}{alias.name}" for alias in node.names)


@functools.lru_cache(maxsize=256)
def _list_imported_names(source: bytes) -> tuple[str, ...]:
    return tuple(_iterate_imported_names(ast.parse(source)))


def _is_first_party(name: str, plugin_package: str, ignore: tuple[str, ...]) -> bool:
    """Return whether the module `name` is part of the plugin, and not a library that it uses."""
    package = name.partition(".")[0]
    if package in ignore:
        return False
    if package == "bench":
        return name.startswith(("bench.kit", "bench.training", "bench.attacks"))
    if plugin_package == "bench":  # Whatever else built-in code imports is a library, wherever it is installed.
        return False
    spec = importlib.util.find_spec(package)
    if package == plugin_package:
        return True
    if spec is None:
        return False
    locations = [spec.origin] if spec.origin else spec.submodule_search_locations
    if not locations:
        return False
    return not any(_is_installed(Path(location).resolve()) for location in locations)


def _is_installed(path: Path) -> bool:
    """Return whether `path` is in a site directory of this environment, or of another one on `sys.path`."""
    return "site-packages" in path.parts or any(path.is_relative_to(directory) for directory in _SITE_DIRECTORIES)


def _iterate_bytecode(value: Any, module: str, visited_ids: set[int], verbatim: bool) -> Iterator[Any]:
    """Yield the bytecode of a class or function of `module`, and that module's constants and helpers that it uses."""
    if isinstance(value, staticmethod | classmethod):
        value = value.__func__
    if isinstance(value, bool | int | float | str | frozenset):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from _iterate_bytecode(item, module, visited_ids, verbatim)
    elif isinstance(value, CodeType) and not verbatim:
        yield _list_instructions(value)
    elif isinstance(value, CodeType):
        yield value.co_code.hex(), value.co_names
        yield from _iterate_bytecode(value.co_consts, module, visited_ids, verbatim)
    elif getattr(value, "__module__", None) == module and id(value) not in visited_ids:
        visited_ids.add(id(value))
        if inspect.isclass(value):
            members = tuple(member for name, member in vars(value).items() if not name.startswith(("__", "_abc")))
            yield from _iterate_bytecode((*members, vars(value).get("__call__")), module, visited_ids, verbatim)
            return
        function = inspect.unwrap(value)
        if inspect.isfunction(function):
            closure = inspect.getclosurevars(function)
            variables = sorted({**closure.globals, **closure.nonlocals}.items())
            yield from _iterate_bytecode(
                (function.__code__, function.__defaults__, *variables), module, visited_ids, verbatim
            )


def _list_instructions(code: CodeType) -> list[Any]:
    """List the operations and operands of `code`, with nothing that depends on its docstrings or line numbers."""
    instructions = [item for item in dis.get_instructions(code) if item.opname not in ("NOP", "EXTENDED_ARG")]
    offsets = [instruction.offset for instruction in instructions]
    operations: list[Any] = []
    for instruction in instructions:
        operand = instruction.argval
        if instruction.opname == "STORE_NAME" and operand in ("__doc__", "__firstlineno__"):
            operations.pop()  # The load of that value, in the body of a nested class.
            continue
        if isinstance(operand, CodeType):
            operand = _list_instructions(operand)
        elif instruction.opcode in dis.hasjrel:
            operand = bisect_left(offsets, operand) - bisect_left(offsets, instruction.offset)
        elif instruction.opcode not in dis.hasconst and instruction.opcode not in dis.hasname:
            operand = instruction.arg
        operations.append((instruction.opname, operand))
    return operations
