"""Builds an `Attack` from a spec, a class or an instance."""

from pathlib import Path

from bench.core.attack import Attack
from bench.plugins import file_loader, registry, specs
from bench.utils.errors import UsageError

AttackLike = str | Attack | type[Attack]


def load_attack(attack_input: object) -> tuple[str, Attack]:
    """Return the name of an attack, and the attack with its settings applied.

    Args:
        attack_input: A spec, a subclass of `Attack` or an instance.

    Raises:
        UsageError: If `attack_input` does not denote an attack, or if a setting is invalid.
    """
    if isinstance(attack_input, Attack):
        return _get_instance_name(attack_input), attack_input
    if isinstance(attack_input, str):
        spec = specs.parse_spec(attack_input)
        if spec.file:
            attack_class = file_loader.load_from_file(spec.file, spec.name)
        else:
            attack_class = registry.load_plugin("attacks", spec.name)
    else:
        spec = specs.Spec(None, getattr(attack_input, "__name__", repr(attack_input)), {})
        attack_class = attack_input
    if not (isinstance(attack_class, type) and issubclass(attack_class, Attack)):
        raise UsageError(f"{spec.name} is not a subclass of bench.Attack")
    name = f"{Path(spec.file).name}:{spec.name}" if spec.file else spec.name
    return name, specs.apply_settings(attack_class, spec)


def _get_instance_name(attack: Attack) -> str:
    """Return the registered name of the class of `attack`, or its default name if it has no entry point."""
    names = {entry_point.value: name for name, entry_point in registry.list_entry_points("attacks").items()}
    return names.get(f"{type(attack).__module__}:{type(attack).__name__}", attack.get_default_name())
