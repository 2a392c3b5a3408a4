"""Compare adversarial attacks. The public names load on first use, so that the command line starts without torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bench import diversity as diversity
    from bench import kit as kit
    from bench import training as training
    from bench.api import leaderboard, load_examples, run, score, verify
    from bench.core.attack import Attack, Batch, FitContext
    from bench.core.dataset import Dataset, Split
    from bench.core.recipe import Context, Recipe
    from bench.core.threat_model import ThreatModel
    from bench.utils.errors import BenchError, UsageError
    from bench.utils.weights import load_into

__all__ = [
    "Attack",
    "Batch",
    "BenchError",
    "Context",
    "Dataset",
    "FitContext",
    "Recipe",
    "Split",
    "ThreatModel",
    "UsageError",
    "leaderboard",
    "load_examples",
    "load_into",
    "run",
    "score",
    "verify",
]

_DEFINING_MODULES = {
    "Attack": "core.attack",
    "Batch": "core.attack",
    "BenchError": "utils.errors",
    "Context": "core.recipe",
    "Dataset": "core.dataset",
    "FitContext": "core.attack",
    "Recipe": "core.recipe",
    "Split": "core.dataset",
    "ThreatModel": "core.threat_model",
    "UsageError": "utils.errors",
    "leaderboard": "api",
    "load_examples": "api",
    "load_into": "utils.weights",
    "run": "api",
    "score": "api",
    "verify": "api",
}


_PUBLIC_MODULES = ("diversity", "kit", "training")


def __getattr__(name: str) -> Any:
    """Import the public module or name `name` on first access."""
    if name in _PUBLIC_MODULES:
        return import_module(f"bench.{name}")
    if name not in _DEFINING_MODULES:
        raise AttributeError(f"module 'bench' has no attribute {name!r}")
    return getattr(import_module(f"bench.{_DEFINING_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, *_PUBLIC_MODULES})
