"""Finds plugins by their entry points, and imports each only when it is named."""

import ast
import importlib.util
import sys
from collections.abc import Mapping
from functools import lru_cache
from importlib.metadata import EntryPoint, EntryPoints, entry_points
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

from bench.utils.errors import BenchError, UsageError, build_unknown_name_error, describe_exception

PluginType = Literal["attacks", "datasets", "targets", "judges", "recipes", "threats"]


def _get_import_path_state() -> tuple[tuple[Path, int], ...]:
    """Return each existing entry of `sys.path` with its modification time, which installing a package changes."""
    paths = [Path(entry).absolute() for entry in sys.path]
    return tuple((path, path.stat().st_mtime_ns) for path in paths if path.exists())


@lru_cache(maxsize=1)
def _scan_entry_points(import_path_state: object) -> EntryPoints:
    """Read the entry points of all installed packages. A run looks up plugins about 25 times."""
    return entry_points()


def list_entry_points(plugin_type: PluginType, dataset: str | None = None) -> dict[str, EntryPoint]:
    """Return the entry points of one plugin type, by name.

    A third-party plugin takes precedence over a built-in one of the same name, so a new built-in plugin shadows none.

    Args:
        plugin_type: The plugin type.
        dataset: If set, only the plugins registered as `DATASET/NAME` are returned, under `NAME`.
    """
    prefix = f"{dataset}/" if dataset else ""
    built_in_first = sorted(
        _scan_entry_points(_get_import_path_state()).select(group=f"bench.{plugin_type}"),
        key=lambda entry: (entry.name, not entry.module.startswith("bench.")),
    )
    return {entry.name.removeprefix(prefix): entry for entry in built_in_first if entry.name.startswith(prefix)}


def is_built_in(definition: object) -> bool:
    """Return whether the class or function `definition` is part of bench."""
    return str(getattr(definition, "__module__", "")).startswith("bench.")


def is_built_in_plugin(plugin_type: PluginType, name: str, dataset: str | None = None) -> bool:
    """Return whether `name` selects one of bench's own plugins. The arguments are those of `load_plugin`."""
    entry = list_entry_points(plugin_type, dataset).get(name)
    return entry is not None and entry.module.startswith("bench.")


def load_plugin(plugin_type: PluginType, name: str, dataset: str | None = None) -> Any:
    """Import and return a plugin.

    Args:
        plugin_type: The plugin type.
        name: The plugin's name. `FAMILY/MEMBER` also matches the entry point `FAMILY/*`, a function that is called
            with `MEMBER`.
        dataset: The data set under which the plugin is registered, if any.

    Raises:
        UsageError: If no plugin matches `name`.
        BenchError: If the plugin raises on import.
    """
    entries = list_entry_points(plugin_type, dataset)
    if plugin_type == "targets" and name not in entries and (name in list_entry_points(plugin_type) or not entries):
        entries = list_entry_points(plugin_type)  # `DATASET/NAME` selects a target of another dataset.
    family, _, member = name.partition("/")
    is_exact_match = name in entries and member != "*"
    entry = entries.get(name if is_exact_match else f"{family}/*")
    if entry is None:
        if suggestions := _find_family_members(name, entries):
            choices = " or ".join(map(repr, suggestions))
            raise UsageError(f"unknown {plugin_type.removesuffix('s')} {name!r}. Did you mean {choices}?")
        raise build_unknown_name_error(plugin_type.removesuffix("s"), name, entries)
    try:
        plugin = entry.load()
        return plugin if is_exact_match else plugin(member)
    except UsageError:
        raise
    except (Exception, SystemExit) as error:
        raise BenchError(f"the plugin {name!r} ({entry.value}) is broken: {describe_exception(error)}") from error


def _find_family_members(name: str, entries: Mapping[str, EntryPoint]) -> list[str]:
    """Return `FAMILY/NAME` for each built-in family whose module has `name` in its `ENTRIES`, in any letter case."""
    if name.lower() in entries:
        return []
    return [
        family.removesuffix("*") + member
        for family, entry in entries.items()
        if family.endswith("/*") and entry.module.startswith("bench.")
        for member in importlib.import_module(entry.module).ENTRIES
        if member.lower() == name.lower()
    ]


def read_summary(entry: EntryPoint) -> str:
    """Return the first line of a plugin's docstring, parsed from its source because importing torch takes seconds."""
    try:
        spec = importlib.util.find_spec(entry.module)
        if spec is None or spec.origin is None:
            return f"broken: there is no module {entry.module}"
        body = ast.parse(Path(spec.origin).read_bytes()).body
    except Exception as error:
        return f"broken: {describe_exception(error)}"
    for node, next_node in pairwise([*body, None]):
        match node, next_node:
            case ast.ClassDef(name=name) | ast.FunctionDef(name=name) as definition, _ if name == entry.attr:
                return (ast.get_docstring(definition) or "").partition("\n")[0]
            case ast.Assign(targets=[ast.Name(id=name)]), ast.Expr(ast.Constant(str(text))) if name == entry.attr:
                return text.partition("\n")[0]
    return ""
