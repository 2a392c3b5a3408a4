"""Imports the modules beside a user's file from their source, and records the source that each was loaded from.

Python's bytecode cache misses an edit of the same size within the same second, even in a new process.
"""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import override

loaded_sources: dict[Path, bytes] = {}
"""The content of each sibling module's file when it was last imported."""

_directories: set[Path] = set()


def is_sibling(module_name: str, path: Path, directory: Path) -> bool:
    """Return whether the module `module_name`, whose file is `path`, is imported from `directory`."""
    top_level_name = module_name.partition(".")[0]
    if top_level_name in ("bench", "__main__"):
        return False
    return path == directory / f"{top_level_name}.py" or path.is_relative_to(directory / top_level_name)


class _UncachedLoader(SourceFileLoader):
    @override
    def get_code(self, fullname: str) -> CodeType:
        source = loaded_sources[Path(self.path)] = self.get_data(self.path)
        return compile(source, self.path, "exec", dont_inherit=True)


class _SiblingFinder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None, /) -> ModuleSpec | None:
        """Return the spec of a sibling module, or None to leave any other module to the next finder."""
        spec = PathFinder.find_spec(name, path, target)
        if spec is None or spec.origin is None or not isinstance(spec.loader, SourceFileLoader):
            return None
        if not any(is_sibling(name, Path(spec.origin), directory) for directory in _directories):
            return None
        spec.loader = _UncachedLoader(name, spec.origin)
        return spec


_FINDER = _SiblingFinder()


def register_directory(directory: Path) -> None:
    """Bypass the bytecode cache for the modules and packages in `directory`."""
    _directories.add(directory)
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _FINDER)
