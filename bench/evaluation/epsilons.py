"""Parses the value of `--eps`, and rejects a bound that is ambiguous or does not suit the norm."""

import math
import re
from collections.abc import Iterable
from itertools import pairwise

from bench.core.config import EpsInput
from bench.core.dataset import Dataset
from bench.core.threat_model import ThreatModel
from bench.plugins import specs
from bench.utils.errors import UsageError, check_usage


def split_eps(value: EpsInput, norm: str | None = None) -> list[str]:
    """Return the text of each number in `value`. Under the `norm` l0, whose bounds are integers, every comma splits.

    Raises:
        UsageError: If a comma may be a decimal separator.
    """
    items = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    tokens = []
    for item in items:
        text = str(item).strip().removesuffix(",")
        check_usage(
            norm == "l0" or not _is_ambiguous(text),
            f"eps is ambiguous: it must be a number with a decimal point, or a list such as 0.0,0.5, got {item!r}",
        )
        tokens += text.split(",")
    return tokens


def _is_ambiguous(text: str) -> bool:
    """Return whether `text` is also plausible with decimal commas, as "0,3", "1,5, 2,5" and "0,5/255" are."""
    integer_parts = re.findall(r"(?:^|(?<=[\s,;]))[+-]?(\d+),(?=\d+(?![\d.]))", text)
    if not integer_parts:
        return False
    if re.search(r"[\s;]", text) or any(int(part) == 0 for part in integer_parts):
        return True
    if "." in text:
        return False
    if not re.fullmatch(r"\d+(,\d+){2,}", text):
        return True
    # "1,2,4" is a sweep, but "1,5,2,5" is not monotonic.
    return len({int(first) < int(second) for first, second in pairwise(text.split(","))}) > 1


def parse_eps_number(value: float | str) -> float:
    """Parse a number such as 0.3 or "8/255".

    Raises:
        UsageError: If `value` is not a finite number.
    """
    try:
        return specs.parse_number(str(value))
    except ValueError:
        raise UsageError(f"eps must be a number such as 0.3 or 8/255, got {value!r}") from None


def check_eps(eps: float, norm: str, dataset: Dataset) -> None:
    """Check that `eps` does not allow every image of `dataset` under `norm`, and is an integer under l0.

    Raises:
        UsageError: If it fails either check.
    """
    if isinstance(norm, ThreatModel):
        check_usage(eps <= norm.max_eps, f"eps must be <= {norm.max_eps:g} under {norm}, got {eps:g}")
        return
    value_count, pixel_count = math.prod(dataset.shape), math.prod(dataset.shape[1:])
    if norm == "l0":
        check_usage(
            eps.is_integer() and eps < pixel_count,
            f"eps must be an integer < {pixel_count} under l0, as it counts pixels, got {eps:g}",
        )
        return
    max_distance = {"linf": 1, "l2": math.sqrt(value_count), "l1": value_count}[norm]
    hint = f" Did you mean {eps:g}/255?" if eps / 255 < max_distance else ""
    check_usage(
        eps < max_distance, f"eps must be < {max_distance:g} under {norm}, as pixels are in [0, 1], got {eps:g}.{hint}"
    )


def get_default_eps(norm: str, dataset: Dataset) -> float:
    """Return the bound under `norm` for a run on `dataset` that names none.

    Raises:
        UsageError: If there is no default.
    """
    if isinstance(norm, ThreatModel):
        return dataset.eps.get(norm, norm.eps)
    check_usage(norm in dataset.eps, f"{dataset.name} has no default eps under {norm}: pass --eps")
    return dataset.eps[norm]
