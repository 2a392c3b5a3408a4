"""Specs, which name a plugin and its settings: `pgd:steps=100,loss=cw` or `my_attack.py:Noise:scale=0.5`."""

import dataclasses
import inspect
import math
import os
import re
import types
import typing
from collections.abc import Callable, Iterator, Mapping
from fractions import Fraction
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, TypeAdapter, ValidationError

from bench.utils.errors import UsageError, build_unknown_name_error

_NAME_PATTERN = re.compile(r"(?P<name>[^:=,]+)(?::(?P<settings>.*))?", re.DOTALL)
_FILE_END_PATTERN = re.compile(r"(?<=\.py)\s*:")
_SETTINGS_START_PATTERN = re.compile(r"([^:=,]+|.+?\.py\s*:[^:=,]+):[\s,]*[\w-]+\s*=")
"""Matches a spec up to the `=` of its first setting."""


class Spec(NamedTuple):
    """A parsed spec.

    Attributes:
        file: The Python file that defines the plugin, or None for a registered plugin.
        name: The plugin's name.
        settings: The unconverted value of each setting, by name.
    """

    file: str | None
    name: str
    settings: dict[str, str]


def parse_spec(text: str) -> Spec:
    """Parse `[FILE.py:]NAME[:key=value,...]`. A value in brackets may contain commas.

    Raises:
        UsageError: If `text` is malformed or repeats a setting.
    """
    file, remainder = _split_file(text.strip())
    match = _NAME_PATTERN.fullmatch(remainder)
    if not match or match["name"].endswith(".py"):
        raise UsageError(f"a spec must be NAME or FILE.py:NAME, with any settings after it as :a=1,b=2, got {text!r}")
    settings: dict[str, str] = {}
    for item in _split_settings(match.groupdict(default="")["settings"]):
        key, separator, value = (part.strip() for part in item.partition("="))
        key = key.replace("-", "_")
        if not key or not separator:
            raise UsageError(f"cannot parse the setting {item.strip()!r} in {text!r}: write name=value")
        if key in settings:
            raise UsageError(f"the setting {key!r} is given twice in {text!r}")
        settings[key] = value[1:-1].strip() if _is_bracketed(value) else value
    return Spec(file, match["name"].strip(), settings)


def _split_file(text: str) -> tuple[str | None, str]:
    """Return the `FILE.py` at the start of `text`, if there is one, and the text after it."""
    splits = [(text[: match.start()], text[match.end() :]) for match in _FILE_END_PATTERN.finditer(text)]
    return next(((file, remainder) for file, remainder in splits if is_path(file)), (None, text))


def is_path(text: str) -> bool:
    """Return whether `text` is a path and not a spec with settings. A file that exists may have any name."""
    # Unlike `Path.is_file` before Python 3.14, this does not raise for a text that is too long for a path.
    return not _SETTINGS_START_PATTERN.match(text) or os.path.isfile(os.path.expanduser(text))  # noqa: PTH111, PTH113


def _is_bracketed(value: str) -> bool:
    return value.startswith("[") and value.endswith("]")


def _split_settings(text: str) -> Iterator[str]:
    """Yield the non-blank items between the commas of `text`, ignoring commas within a bracketed value."""
    pending_parts: list[str] = []
    for part in text.split(","):
        pending_parts.append(part)
        item = ",".join(pending_parts)
        value = item.partition("=")[2].lstrip()
        if value.startswith("[") and item.count("[") > item.count("]"):
            continue
        pending_parts = []
        if item.strip():
            yield item
    if pending_parts:
        raise UsageError(f"a bracket is not closed in {text!r}")


def parse_number(text: str) -> float:
    """Parse a decimal number or a fraction such as 8/255.

    Raises:
        ValueError: If `text` is neither, or if its value is not finite.
    """
    numerator, slash, denominator = text.partition("/")
    divisor = float(denominator) if slash else 1.0
    if divisor == 0 or not math.isfinite(divisor):
        raise ValueError(f"the denominator must be finite and nonzero, got {text!r}")
    value = float(numerator) / divisor
    if not math.isfinite(value):
        raise ValueError(f"the number must be finite, got {text!r}")
    return value


def format_number(value: float) -> str:
    """Return the shortest text that `parse_number` converts to exactly `value`: a decimal, or a fraction over 255."""
    if not math.isfinite(value * 255):
        return repr(value)
    candidates = [repr(value)]
    numerator = Fraction(value * 255).limit_denominator(1)
    if float(numerator) / 255 == value:
        candidates.append(f"{numerator}/255")
    return min(candidates, key=len)


_SCALAR_SCHEMAS: dict[object, tuple[Any, str]] = {
    bool: (bool, "true or false"),
    int: (Annotated[int, BeforeValidator(lambda text: int(text))], "an integer"),  # Python's syntax, not pydantic's.
    float: (Annotated[float, BeforeValidator(parse_number)], "a number, such as 0.01 or 2/255"),
    str: (str, "a string"),
}
"""The pydantic schema that converts text to each type, and a description of the text that it accepts."""


def _build_literal_schema(literal_type: object) -> tuple[Any, str]:
    """Return the schema and description of a `Literal` type, whose choices match case-insensitively."""
    choices = {str(choice).lower(): choice for choice in typing.get_args(literal_type)}
    schema = Annotated[literal_type, BeforeValidator(lambda text: choices.get(text.lower(), text))]  # type: ignore[valid-type]
    return schema, f"one of {', '.join(choices)}"


def _convert_setting(name: str, text: str, setting_type: object) -> object:
    """Convert `text` to `setting_type`, or to the first member of a union. `name` is for the error message."""
    if typing.get_origin(setting_type) in (types.UnionType, typing.Union):
        member_types = typing.get_args(setting_type)
        if text.lower() == "none" and types.NoneType in member_types:
            return None
        setting_type = next(member for member in member_types if member is not types.NoneType)
    if typing.get_origin(setting_type) is Literal:
        schema, expected = _build_literal_schema(setting_type)
    elif setting_type in _SCALAR_SCHEMAS:
        schema, expected = _SCALAR_SCHEMAS[setting_type]
    else:
        raise UsageError(
            f"{name} must be set in Python, as its type is not bool, int, float, str or a Literal, got {text!r}"
        )
    try:
        return TypeAdapter(schema).validate_python(text)
    except ValidationError:
        raise UsageError(f"{name} must be {expected}, got {text!r}") from None


def _convert_settings(spec: Spec, setting_types: Mapping[str, object]) -> dict[str, Any]:
    values = {}
    for key, text in spec.settings.items():
        if key not in setting_types:
            raise build_unknown_name_error(f"{spec.name} setting", key, setting_types)
        values[key] = _convert_setting(f"{spec.name}: {key}", text, setting_types[key])
    return values


def convert_arguments(function: Callable[..., Any], spec: Spec) -> dict[str, Any]:
    """Convert the settings of `spec` to keyword arguments of `function`.

    A parameter without an annotation has the type of its default, or `str` if that is missing or None.

    Raises:
        UsageError: If a setting is unknown or cannot be converted.
    """
    if not spec.settings:
        return {}
    parameter_types = {}
    for name, parameter in inspect.signature(function, eval_str=True).parameters.items():
        if parameter.annotation is not parameter.empty:
            parameter_types[name] = parameter.annotation
        elif parameter.default is None or parameter.default is parameter.empty:
            parameter_types[name] = str
        else:
            parameter_types[name] = type(parameter.default)
    return _convert_settings(spec, parameter_types)


def apply_settings(plugin: Any, spec: Spec) -> Any:
    """Return an instance of `plugin` with the settings of `spec`.

    Args:
        plugin: A class to instantiate, or a dataclass instance to copy.
        spec: The spec whose settings name fields of `plugin`.

    Raises:
        UsageError: If a setting is unknown, cannot be converted or is rejected by the constructor.
    """
    is_class = isinstance(plugin, type)
    values = {}
    if spec.settings:
        type_hints = typing.get_type_hints(plugin if is_class else type(plugin))
        values = _convert_settings(spec, {field.name: type_hints.get(field.name) for field in _list_fields(plugin)})
    try:
        return plugin(**values) if is_class else dataclasses.replace(plugin, **values)
    except (TypeError, ValueError) as error:
        raise UsageError(f"{spec.name}: {error}") from error


def _list_fields(plugin: object) -> list[dataclasses.Field[Any]]:
    return [field for field in dataclasses.fields(plugin) if field.init] if dataclasses.is_dataclass(plugin) else []


def get_settings(plugin: object) -> dict[str, Any]:
    """Return the settings of a plugin instance, by name."""
    return {field.name: getattr(plugin, field.name) for field in _list_fields(plugin)}


def get_changed_settings(plugin: object) -> dict[str, Any]:
    """Return the settings of a plugin instance that differ from their defaults."""
    defaults = {
        field.name: field.default_factory() if callable(field.default_factory) else field.default
        for field in _list_fields(plugin)
    }
    return {name: value for name, value in get_settings(plugin).items() if repr(value) != repr(defaults[name])}


def format_spec(name: str, settings: Mapping[str, Any]) -> str:
    """Format a plugin's `name` and `settings` in the syntax of `parse_spec`."""
    return ":".join(part for part in (name, format_settings(settings)) if part)


def format_settings(settings: Mapping[str, Any]) -> str:
    """Format `settings` as `key=value,...`."""
    return ",".join(f"{key}={_format_value(value)}" for key, value in settings.items())


def _format_value(value: object) -> str:
    if isinstance(value, float):
        return format_number(value)
    if value is None or isinstance(value, bool):
        return str(value).lower()
    text = " ".join(str(value).splitlines())
    if isinstance(value, str) and ("," in text or _is_bracketed(text)):
        return f"[{text}]"
    return text
