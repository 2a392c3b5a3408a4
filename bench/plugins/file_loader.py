"""Loads a name from a user's Python file, reloading the file and its sibling modules after an edit."""

import hashlib
import importlib
import sys
import time
from pathlib import Path
from types import ModuleType
from typing import Any

from bench.plugins import source_importer
from bench.utils.errors import UsageError, build_unknown_name_error, describe_exception
from bench.utils.files import ensure_file_exists

_MODULE_PREFIX = "_bench_user_"

_load_times_ns: dict[Path, int] = {}
"""The time at which a file was last loaded from each directory."""
_current_module_names: set[str] = set()
"""The modules that `load_from_file` has executed since the last `expire_loaded_files`."""


def expire_loaded_files() -> None:
    """Make `load_from_file` execute each file again, because the data that it reads on import may have changed."""
    _current_module_names.clear()


def load_from_file(file: str, name: str) -> Any:
    """Execute the Python file `file` and return its global `name`.

    Raises:
        UsageError: If `file` does not exist, raises on import or does not define `name`.
    """
    path = ensure_file_exists(file).resolve()
    source = path.read_bytes()
    _prepare_imports(path.parent)
    # The module is named by its content and bypasses the bytecode cache, so that an edit takes effect immediately,
    # even in a process that has already loaded the file.
    module_name = f"{_MODULE_PREFIX}{hashlib.sha256(bytes(path) + source).hexdigest()[:16]}"
    if module_name not in sys.modules or module_name not in _current_module_names:
        module = sys.modules[module_name] = ModuleType(module_name)
        module.__file__ = str(path)
        try:
            exec(compile(source, path, "exec", dont_inherit=True), vars(module))
        except (Exception, SystemExit) as error:
            del sys.modules[module_name]
            raise UsageError(f"{file} could not be imported: {describe_exception(error)}") from error
        _current_module_names.add(module_name)
    namespace = vars(sys.modules[module_name])
    if name not in namespace:
        defined_names = [key for key, value in namespace.items() if getattr(value, "__module__", None) == module_name]
        raise build_unknown_name_error(f"name in {file}:", name, defined_names)
    return namespace[name]


def _prepare_imports(directory: Path) -> None:
    """Put `directory` first on `sys.path`, and unload stale modules.

    The modules from `directory` are stale if one was edited. Those from another directory are stale if `directory`
    has a module of the same name.
    """
    for loaded_directory, load_time_ns in _load_times_ns.items():
        modules = _find_loaded_modules(loaded_directory)
        top_level_names = {name.partition(".")[0] for name in modules}
        if loaded_directory == directory:
            sibling_paths = [path for name, path in modules.items() if not name.startswith(_MODULE_PREFIX)]
            is_stale = any(_is_edited(path, load_time_ns) for path in sibling_paths)
        else:
            is_stale = any(
                (directory / name).is_dir() or (directory / f"{name}.py").exists() for name in top_level_names
            )
        if is_stale:
            _unload_modules(top_level_names)
    _load_times_ns[directory] = time.time_ns()
    sys.path[:] = [str(directory), *(entry for entry in sys.path if entry != str(directory))]
    source_importer.register_directory(directory)
    importlib.invalidate_caches()


def _is_edited(path: Path, load_time_ns: int) -> bool:
    """Compare `path` with its imported source. For a module that was imported earlier, use its modification time."""
    if not path.exists():
        return True
    if path in source_importer.loaded_sources:
        return path.read_bytes() != source_importer.loaded_sources[path]
    return path.stat().st_mtime_ns >= load_time_ns


def _unload_modules(top_level_names: set[str]) -> None:
    """Remove modules and their submodules from `sys.modules`."""
    for name in list(sys.modules):
        if name.partition(".")[0] in top_level_names:
            del sys.modules[name]


def _find_loaded_modules(directory: Path) -> dict[str, Path]:
    """Return the file of each module that `load_from_file` or an import has loaded from `directory`, by name."""
    modules = {}
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if not isinstance(file, str) or not file.startswith(str(directory)):
            continue
        path = Path(file)
        if name.startswith(_MODULE_PREFIX):
            is_from_directory = path.parent == directory
        else:
            is_from_directory = source_importer.is_sibling(name, path, directory)
        if is_from_directory:
            modules[name] = path
    return modules
