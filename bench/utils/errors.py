"""Failures that a user can act on. The command line prints each as one line."""

from collections.abc import Callable, Iterable
from difflib import get_close_matches
from operator import ge, gt, le, lt


class BenchError(Exception):
    """An operation failed."""

    exit_status = 1


class UsageError(BenchError, ValueError):
    """An argument, setting or input file is invalid."""

    exit_status = 2


def build_unknown_name_error(category: str, name: str, choices: Iterable[str]) -> UsageError:
    """Return the error for a `name` of a `category`, such as attack, that is not in `choices`. Suggest the closest."""
    names = sorted(choices)
    closest = get_close_matches(name.lower(), names, n=1)
    hint = f" Did you mean {closest[0]!r}?" if closest else ""
    return UsageError(f"unknown {category} {name!r}.{hint} Choices: {', '.join(names) or 'none'}.")


def check_usage(condition: bool, message: str) -> None:
    """Raise `UsageError(message)` unless `condition` is true."""
    if not condition:
        raise UsageError(message)


def wrap_user_errors[Result](function: Callable[[], Result], message_prefix: str) -> Result:
    """Call `function`, which runs a user's code or reads a user's file, and return its result.

    Raises:
        BenchError: If `function` raises one. It keeps its type, and its message gains `message_prefix`.
        UsageError: If `function` raises any other exception, or exits.
    """
    try:
        return function()
    except BenchError as error:
        raise type(error)(f"{message_prefix}: {error}") from error
    except (Exception, SystemExit) as error:
        raise UsageError(f"{message_prefix}: {describe_exception(error)}") from error


def describe_exception(error: BaseException) -> str:
    """Return the type and message of `error` on one line."""
    return " ".join(f"{type(error).__name__}: {error}".split())


def check_range(
    name: str,
    value: float | None,
    *,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    below: float | None = None,
    hint: str = "",
) -> None:
    """Check one parameter against its bounds.

    Args:
        name: The parameter's name, as the user writes it.
        value: Its value. None, which stands for a default, always passes.
        at_least: The inclusive lower bound.
        above: The exclusive lower bound.
        at_most: The inclusive upper bound.
        below: The exclusive upper bound.
        hint: Advice to append to the error message.

    Raises:
        UsageError: If `value` is out of range or NaN.
    """
    comparisons = [(">=", ge, at_least), (">", gt, above), ("<=", le, at_most), ("<", lt, below)]
    bounds = [(symbol, compare, bound) for symbol, compare, bound in comparisons if bound is not None]
    if value is None or all(compare(value, bound) for _, compare, bound in bounds):
        return
    expected = " and ".join(f"{symbol} {bound}" for symbol, _, bound in bounds)
    raise UsageError(f"{name} must be {expected}, got {value}" + (f"; {hint}" if hint else ""))
