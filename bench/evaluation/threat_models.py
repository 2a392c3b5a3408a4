"""Finds a threat model by its name: a norm, one that an attack declares, or a registered one."""

from collections.abc import Iterable

from bench.core.attack import NORMS, Threat
from bench.core.threat_model import ThreatModel
from bench.plugins import registry
from bench.utils.errors import UsageError, build_unknown_name_error, check_usage


def load_threat_model(text: str, declared: Iterable[Threat] = ()) -> Threat:
    """Return the bounded threat model that `text` names, ignoring case.

    Args:
        text: The name.
        declared: The threat models of an attack, which need not be registered.

    Raises:
        UsageError: If no threat model has that name.
    """
    name = text.strip().lower()
    known = [*NORMS, *(threat for threat in declared if isinstance(threat, ThreatModel))]
    if name in known:
        return known[known.index(name)]  # type: ignore[arg-type]
    registered = registry.list_entry_points("threats")
    if name not in registered:
        raise build_unknown_name_error("norm", name, [*known, *registered])
    threat_model = registry.load_plugin("threats", name)
    if not isinstance(threat_model, ThreatModel) or threat_model != name:
        raise UsageError(f"the entry point {name!r} must be a bench.ThreatModel of that name, got {threat_model!r}")
    return threat_model


def load_recorded_threat_model(name: str) -> Threat:
    """Return the threat model of a stored run.

    Raises:
        UsageError: If it is a plugin's, and is not registered.
    """
    if name == "unrestricted":
        return "unrestricted"
    check_usage(
        name in NORMS or name in registry.list_entry_points("threats"),
        f"the run's threat model {name!r} is not installed: register it as an entry point in bench.threats",
    )
    return load_threat_model(name)
