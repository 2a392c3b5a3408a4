"""Determines whether the digests of a job prove its identity, or a user's code can change it without changing them."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from pathlib import Path

from torch import nn

from bench.core.attack import Attack
from bench.core.dataset import Dataset
from bench.core.target import Target
from bench.evaluation.job import Job
from bench.plugins import registry, specs
from bench.utils import hashing

LOG_SUFFIXES = (".log", ".txt", ".csv", ".jsonl")
"""The files that an attack may append to as it runs. Hashing one would keep an interrupted run from resuming."""


def _iterate_attributes(value: object, visited_ids: set[int]) -> Iterator[object]:
    """Yield `value`, and the values nested in it through containers, dataclasses and attacks."""
    if id(value) in visited_ids:
        return
    visited_ids.add(id(value))
    yield value
    if isinstance(value, Attack) or (is_dataclass(value) and not isinstance(value, type | Target)):
        value = getattr(value, "__dict__", {})
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from _iterate_attributes(item, visited_ids)


def list_custom_attacks(attack: Attack) -> list[Attack]:
    """Return those of `attack` and its inner attacks whose class is not built in."""
    attacks = (value for value in _iterate_attributes(attack, set()) if isinstance(value, Attack))
    return [candidate for candidate in attacks if not registry.is_built_in(type(candidate))]


def list_custom_models(job: Job) -> list[Target]:
    """Return those of the target and the attack's surrogate models that are not built in."""
    job.attack.assets(job.dataset)  # Loads the surrogate models.
    surrogates = {value.name: value for value in _iterate_attributes(job.attack, set()) if isinstance(value, Target)}
    return [target for target in (job.target, *surrogates.values()) if not _is_built_in_target(target, job.dataset)]


def _is_built_in_target(target: Target, dataset: Dataset) -> bool:
    return registry.is_built_in_plugin("targets", target.name, dataset.name) and _has_built_in_layers(target.model)


def _has_built_in_layers(network: nn.Module) -> bool:
    layer_types = {type(layer) for layer in network.modules()}
    return all(registry.is_built_in(layer) or layer.__module__.startswith("torch.") for layer in layer_types)


def has_custom_network(job: Job) -> bool:
    """Return whether the attack declares a network that a user's code defines or builds, such as a generator."""
    networks = [asset for asset in job.attack.assets(job.dataset) if isinstance(asset, nn.Module)]
    names_function = any(isinstance(value, str) and ".py:" in value for value in _iterate_attributes(job.attack, set()))
    return any(names_function or not _has_built_in_layers(network) for network in networks)


def has_custom_dataset(job: Job) -> bool:
    """Return whether the dataset is a user's data or a third-party plugin."""
    if job.dataset.is_custom:
        return True
    return not (registry.is_built_in_plugin("datasets", job.dataset.name) and registry.is_built_in(job.dataset.load))


def is_provable(job: Job) -> bool:
    """Return whether `job` runs only built-in code, so that its digests determine its result."""
    return not (
        list_custom_attacks(job.attack) or list_custom_models(job) or has_custom_network(job) or has_custom_dataset(job)
    )


def hash_undeclared_assets(attack: Attack) -> str | None:
    """Hash the networks that a user's attack holds and the files that its settings name. None if there are none.

    This separates the runs of attacks that differ only in these. It does not prove that two attacks are the same.
    """
    digests = []
    for custom_attack in list_custom_attacks(attack):
        for value in _iterate_attributes(specs.get_settings(custom_attack) or vars(custom_attack), set()):
            if isinstance(value, nn.Module):
                digests.append(hashing.hash_values(list(value.state_dict().values())))
            elif isinstance(value, str | Path) and Path(value).suffix not in LOG_SUFFIXES:
                with suppress(OSError, RuntimeError, ValueError):  # Most strings are not paths.
                    if (path := Path(value).expanduser()).is_file():
                        digests.append(hashing.hash_assets([path]))
    return hashing.hash_values(digests) if digests else None
