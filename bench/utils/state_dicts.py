"""Finds a network's state dict in a training checkpoint, at any nesting depth and under any key prefix."""

import logging
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from bench.utils.checkpoints import Placeholder
from bench.utils.errors import UsageError

logger = logging.getLogger(__name__)


StateDict = Mapping[str, Any]

_WRAPPER_PATTERN = re.compile(r"(?<![^.])(module|_orig_mod)\.")
"""What `DataParallel`, `DistributedDataParallel` and `torch.compile` insert into parameter names."""
_AVERAGED_PATTERN = re.compile(r"(?<![a-z])(ema|swa)(?![a-z])", re.IGNORECASE)


@dataclass(frozen=True)
class _Candidate:
    """A set of weights whose names match the network's.

    Attributes:
        state_dict: The weights, under the network's names.
        unused_names: The other entries of the mapping that holds them.
    """

    state_dict: StateDict
    unused_names: list[str]


def select_state_dict(checkpoint: Any, expected_names: Collection[str], key: str | None = None) -> StateDict:
    """Return the weights in `checkpoint` for a network, under the network's names.

    Args:
        checkpoint: The deserialized file.
        expected_names: The keys of the network's own state dict.
        key: The dotted path of the weights: nested keys, then any prefix of the parameter names.

    Returns:
        The matching state dict. If none matches, the closest one, so that `load_state_dict` reports the differences.

    Raises:
        UsageError: If there are no tensors, if `key` is unknown, or if `key` is None and a choice is needed.
    """
    mappings = dict(_find_tensor_mappings(checkpoint, "", set()))
    if not mappings:
        raise UsageError(f"it holds no state dict (its top-level type is {type(checkpoint).__name__})")
    candidates = {
        _join_path(path, prefix.removesuffix(".")): candidate
        for path, mapping in mappings.items()
        for prefix, candidate in _find_candidates(mapping, expected_names)
    }
    choices = " or ".join(f"key={path!r}" for path in candidates or mappings)
    if key is None:
        key = _choose_default_key(candidates, choices) if candidates else _find_closest_key(mappings, expected_names)
        ignored_keys = [name for name in _list_averaged_keys(checkpoint) if not key.startswith(name)]
        if ignored_keys:
            logger.warning("Using the checkpoint's weights at key=%r, not those at %r.", key, ignored_keys[0])
    if key in candidates:
        state_dict = candidates[key].state_dict
    elif key in mappings:
        state_dict = _remove_common_wrappers(mappings[key], expected_names)
    else:
        raise UsageError(f"it has no matching weights at key={key!r}; pass {choices} to bench.load_into")
    for name, value in state_dict.items():
        if _contains_placeholder(value):
            raise UsageError(f"its entry {name!r} holds a NumPy or other metadata object, expected a tensor")
    return state_dict


def _join_path(*parts: str) -> str:
    return ".".join(filter(None, parts))


def _find_tensor_mappings(value: Any, path: str, visited_ids: set[int]) -> Iterator[tuple[str, StateDict]]:
    """Yield each nested mapping that has string keys and holds a tensor, with its dotted path."""
    if not isinstance(value, Mapping | list | tuple):
        return
    children = dict(value.items() if isinstance(value, Mapping) else enumerate(value))
    if all(isinstance(name, str) for name in children) and any(isinstance(item, Tensor) for item in children.values()):
        yield path, value  # type: ignore[misc]
    if id(value) in visited_ids:  # A pickle can hold cycles.
        return
    visited_ids.add(id(value))
    for name, child in children.items():
        yield from _find_tensor_mappings(child, _join_path(path, str(name)), visited_ids)


def _find_candidates(mapping: StateDict, expected_names: Collection[str]) -> Iterator[tuple[str, _Candidate]]:
    """Yield each prefix under which `mapping` has the network's names, omitting longer prefixes of the same entries."""
    groups: dict[str, dict[str, Any]] = defaultdict(dict, {"": mapping})  # type: ignore[dict-item]
    for name, value in mapping.items():
        for dot in re.finditer(r"\.", name):
            groups[name[: dot.end()]][name[dot.end() :]] = value
    # BatchNorm has no `num_batches_tracked` before PyTorch 0.4.1, and `load_state_dict` accepts its absence.
    required_names = {name for name in expected_names if not name.endswith("num_batches_tracked")}
    matched_groups: set[frozenset[str]] = set()
    for prefix, group in groups.items():
        if not len(required_names) <= len(group) <= len(expected_names):
            continue
        state_dict, used_names = _match_wrappers(group, expected_names), frozenset(prefix + name for name in group)
        if required_names <= set(state_dict) <= set(expected_names) and used_names not in matched_groups:
            matched_groups.add(used_names)
            yield prefix, _Candidate(state_dict, [name for name in mapping if name not in used_names])


def _match_wrappers(state_dict: StateDict, expected_names: Collection[str]) -> StateDict:
    """Rename the entries that differ from a name of the network only by wrappers, unless two entries would collide."""
    if set(state_dict) <= set(expected_names):
        return state_dict  # This keeps the layer versions in its `_metadata` attribute.
    unwrapped_names = {_WRAPPER_PATTERN.sub("", name): name for name in expected_names}
    renamed = {unwrapped_names.get(_WRAPPER_PATTERN.sub("", name), name): value for name, value in state_dict.items()}
    return renamed if len(renamed) == len(state_dict) else state_dict


def _remove_common_wrappers(state_dict: StateDict, expected_names: Collection[str]) -> StateDict:
    """Remove the leading wrappers that all names have, so that a layer's load hook can convert outdated names."""
    while all(_WRAPPER_PATTERN.match(name) for name in state_dict) and not set(state_dict) & set(expected_names):
        state_dict = {name.partition(".")[2]: value for name, value in state_dict.items()}
    return state_dict


def _choose_default_key(candidates: Mapping[str, _Candidate], choices: str) -> str:
    (key, first), *others = candidates.items()
    if not all(_are_equal(first.state_dict, other.state_dict) for _, other in others):
        raise UsageError(f"it holds {len(candidates)} sets of weights; pass {choices} to bench.load_into")
    if first.unused_names:
        raise UsageError(
            f"it also holds entries that the network lacks, such as {first.unused_names[0]!r}; "
            f"add them to the network, or pass {choices} to bench.load_into to ignore them"
        )
    return key


def _find_closest_key(mappings: Mapping[str, StateDict], expected_names: Collection[str]) -> str:
    def compute_similarity(path: str) -> tuple[int, int]:
        return len(set(_match_wrappers(mappings[path], expected_names)) & set(expected_names)), len(mappings[path])

    return max(mappings, key=compute_similarity)


def _list_averaged_keys(checkpoint: Any) -> list[str]:
    """List the top-level containers that are named as averaged weights, which may be partial or unnamed."""
    entries = checkpoint.items() if isinstance(checkpoint, Mapping) else ()
    names = [str(name) for name, value in entries if isinstance(value, Mapping | list)]
    return [name for name in names if _AVERAGED_PATTERN.search(name)]


def _are_equal(first: StateDict, second: StateDict) -> bool:
    return first.keys() == second.keys() and all(
        isinstance(value, Tensor) and isinstance(second[name], Tensor) and torch.equal(value, second[name])
        for name, value in first.items()
    )


def _contains_placeholder(value: Any) -> bool:
    if isinstance(value, Mapping | list | tuple):
        return any(map(_contains_placeholder, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, Placeholder) or value is Placeholder
