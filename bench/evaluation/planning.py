"""Converts the options of a run into jobs, and rejects invalid options before any long computation."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, get_args

from bench.core.attack import NORMS, Access, Attack, Goal, Threat
from bench.core.config import EpsInput, EvaluationConfig
from bench.core.dataset import Dataset
from bench.core.threat_model import ThreatModel
from bench.data import snapshots
from bench.data.adaptation import DatasetAdapter
from bench.data.class_map import read_class_map
from bench.data.loading import load_dataset
from bench.evaluation import epsilons, threat_models
from bench.evaluation.job import Job
from bench.kit.batching import limit_chunk_size
from bench.models import loading
from bench.plugins import registry, specs
from bench.plugins.attack_loader import AttackLike, load_attack
from bench.plugins.suites import Suite, SuiteEntry
from bench.utils import devices
from bench.utils.errors import UsageError, build_unknown_name_error, check_range, check_usage

DEFAULT_SAMPLES = 10_000
MAX_SAMPLES = 1_000_000
MAX_EPS_COUNT = 100
MAX_EOT = 10_000


class _ResolvedAttack(NamedTuple):
    entry: SuiteEntry
    name: str
    attack: Attack
    threat: Threat
    goal: Goal


def plan_jobs(
    config: EvaluationConfig,
    suite: Suite | None = None,
    dataset: Dataset | None = None,
    *,
    has_other_targets: bool = False,
) -> list[Job]:
    """Build a job for each attack and eps.

    Args:
        config: The options of the run.
        suite: The suite that `config.suite` names. Its attacks come first.
        dataset: The dataset that `config` names, if it is already loaded.
        has_other_targets: Whether the command has other targets, for which `config.class_map` may be meant.

    Raises:
        UsageError: If an option is out of range, or does not apply to an attack.
    """
    attacks, requested_count = config.list_attacks(), config.samples
    check_usage(bool(attacks or suite), "name an attack or a suite; `bench list` shows them")
    check_range("batch-size", config.batch_size, at_least=1, at_most=MAX_SAMPLES)
    if dataset is None:
        dataset = load_dataset(config.dataset, config.image_size)
    class_map = None
    if config.class_map is not None:
        class_map = read_class_map(config.class_map, dataset.classes)._replace(is_shared=has_other_targets)
    if suite:
        is_registered = isinstance(config.dataset, str) and not dataset.is_custom
        attacks = [*suite.get_entries(str(config.dataset) if is_registered else dataset.name), *attacks]
        if requested_count is None:
            requested_count = suite.samples
            if requested_count is not None and dataset.is_custom:
                requested_count = min(requested_count, dataset.test_size)
    options = config.get_attack_options()
    target_class = None
    if config.target_class is not None:
        target_class = _parse_target_class(config.target_class, dataset)
        check_usage(config.targeted is not False, "--target-class and --untargeted contradict each other")
        options["targeted"] = True
    resolved_attacks = [_resolve_attack(attack, options) for attack in attacks]
    norms = {resolved.threat for resolved in resolved_attacks if resolved.threat != "unrestricted"}
    _check_bound_options(config, norms)
    sample_count = _resolve_sample_count(requested_count, dataset, is_bounded=bool(norms))
    # A scheduler's workers may have a GPU that this machine, which fits and judges, lacks.
    device = devices.select_device("auto" if config.scheduler and str(config.device) != "cpu" else str(config.device))

    variants = [
        (resolved, eps)
        for resolved in resolved_attacks
        for eps in _parse_eps_list(resolved.entry.eps, resolved.threat, dataset)
    ]

    def resolve_settings(dataset: Dataset) -> list[Attack]:
        return [resolved.attack.resolve(dataset, resolved.threat, eps) for resolved, eps in variants]

    # An invalid setting is reported before the target is loaded, unless that may change the classes or the channels.
    configured_attacks = [] if dataset.is_custom else resolve_settings(dataset)
    eot_values = [resolved.entry.eot for resolved in resolved_attacks]
    eot = None if None in eot_values else min(filter(None, eot_values))
    adapter = DatasetAdapter(dataset, class_map, device)
    with limit_chunk_size(config.batch_size):
        target = loading.load_target(
            config.get_only_target(), dataset, device, eot, adapt_dataset=adapter.adapt_to_model
        )
    dataset = adapter.dataset
    if dataset.is_custom:
        configured_attacks = resolve_settings(dataset)
    if target_class is not None and dataset.label_map is not None:
        target_class = dataset.label_map[target_class]
    test = None
    if norms:
        test = dataset.load_test_subset(sample_count, None if target_class is None else dataset.classes[target_class])
        available_count = len(test.labels)
        check_usage(available_count > 0, "all test images are of the target class")
        check_usage(
            config.samples is None or available_count == sample_count,
            f"samples is {sample_count}, but only {available_count:,} test images are not of the target class",
        )
        sample_count = available_count
        if dataset.is_custom:
            test = snapshots.store_snapshot(config.output_directory, dataset, test)
    jobs = []
    for (resolved, eps), attack in zip(variants, configured_attacks, strict=True):
        job = Job(
            name=resolved.name,
            label=specs.format_spec(resolved.name, specs.get_changed_settings(resolved.attack)),
            attack=attack,
            dataset=dataset,
            test=None if resolved.threat == "unrestricted" else test,
            target=target,
            threat=resolved.threat,
            eps=eps,
            goal=resolved.goal,
            target_class=target_class,
            samples=sample_count,
            seed=config.seed,
            device=device,
            max_passes=resolved.entry.max_passes,
            eot=resolved.entry.eot,
            title=resolved.entry.title,
            published=resolved.entry.published,
            batch_size=config.batch_size,
        )
        jobs.append(job)
    return jobs


def _resolve_attack(spec: AttackLike | SuiteEntry, options: Mapping[str, Any]) -> _ResolvedAttack:
    """Load an attack, and select its threat model and goal from `options`, its suite entry and its defaults."""
    entry = spec if isinstance(spec, SuiteEntry) else SuiteEntry(spec)
    for option, value in options.items():
        suite_value = getattr(entry, option)
        check_usage(
            suite_value is None or _normalize_option(option, suite_value) == _normalize_option(option, value),
            f"the suite sets {option} for {entry.attack} to {suite_value!r}, so the command cannot set it to {value!r}",
        )
    entry = replace(entry, **options)
    name, attack = load_attack(entry.attack)
    norm = parse_norm(entry.norm, attack.threats)
    check_range("eot", entry.eot, at_least=1, at_most=MAX_EOT)
    check_range("max-passes", entry.max_passes, at_least=2 * (entry.eot or 1))
    _check_declarations(name, attack)

    threat, goal = attack.threats[0], attack.goals[0]
    if norm is not None and any(supported != "unrestricted" for supported in attack.threats):
        threat = norm
    elif threat != "unrestricted":
        threat = threat_models.load_threat_model(threat, attack.threats)
    if entry.targeted is not None:
        goal = "targeted" if entry.targeted else "untargeted"
    check_usage(
        threat in attack.threats, f"{name} does not run under {threat}; it supports {', '.join(attack.threats)}"
    )
    check_usage(goal in attack.goals, f"{name} cannot be {goal}; it supports {', '.join(attack.goals)}")
    return _ResolvedAttack(entry, name, attack, threat, goal)


def _normalize_option(option: str, value: Any) -> object:
    """Return a value that is equal for all spellings of `value`, such as 0.3, "0.30" and ["3/10"] for eps."""
    if option == "eps":
        return {epsilons.parse_eps_number(token) for token in epsilons.split_eps(value)}
    return value.strip().lower() if option == "norm" else value


def _check_declarations(name: str, attack: Attack) -> None:
    """Check the class attributes `access`, `threats` and `goals` of `attack`."""
    access_levels = get_args(Access)
    check_usage(attack.access in access_levels, f"{name}.access must be one of {access_levels}, got {attack.access!r}")
    custom_threats = [threat for threat in attack.threats if isinstance(threat, ThreatModel)]
    threats = (*NORMS, "unrestricted", *registry.list_entry_points("threats"), *custom_threats)
    for attribute, allowed in (("threats", threats), ("goals", get_args(Goal))):
        declared = getattr(attack, attribute)
        check_usage(
            bool(declared) and set(declared) <= set(allowed),
            f"{name}.{attribute} must be a tuple from {allowed}, got {declared!r}",
        )


def _check_bound_options(config: EvaluationConfig, norms: Collection[str]) -> None:
    """Check that `--eps` and `--norm` apply to the bounded attacks of the run, whose norms are `norms`."""
    if not norms and (config.eps is not None or config.norm is not None):
        raise UsageError("--eps and --norm do not apply to an unrestricted attack")
    if len(norms) > 1 and config.eps is not None:
        names = " and ".join(sorted(norms, reverse=True)[:2])
        raise UsageError(f"one --eps cannot apply to attacks under both {names}: pass --norm, or run them separately")


def parse_norm(text: str | None, declared: Collection[Threat] = ()) -> Threat | None:
    """Return `threat_models.load_threat_model(text, declared)`, or None if `text` is None."""
    return None if text is None else threat_models.load_threat_model(text, declared)


def _parse_eps_list(value: EpsInput, threat: Threat, dataset: Dataset) -> Sequence[float | None]:
    """Return the values of eps, the largest first: a minimum-distance attack runs at it and is rescored at the rest."""
    if threat == "unrestricted":
        return [None]
    if value is None:
        return [epsilons.get_default_eps(threat, dataset)]
    values = [parse_eps(token, threat, dataset) for token in epsilons.split_eps(value, threat)]
    check_usage(0 < len(values) <= MAX_EPS_COUNT, f"eps takes from 1 to {MAX_EPS_COUNT} values, got {len(values)}")
    return sorted(set(values), reverse=True)


def parse_eps(value: float | str, norm: str, dataset: Dataset) -> float:
    """Parse one perturbation bound, such as 0.3 or "8/255".

    Raises:
        UsageError: If `value` is not a number, is negative, or allows every image of `dataset` under `norm`.
    """
    eps = epsilons.parse_eps_number(value)
    check_usage(eps >= 0, f"eps must not be negative, got {value}")
    epsilons.check_eps(eps, norm, dataset)
    return abs(float(eps))  # Converts -0.0 to 0.0.


def _parse_target_class(value: int | str, dataset: Dataset) -> int:
    """Return the label of the class whose name or index is `value`."""
    labels_by_name = {str(label): label for label in range(len(dataset.classes))}
    labels_by_name |= {name.lower(): label for label, name in enumerate(dataset.classes)}
    name = str(value).strip().lower()
    if name not in labels_by_name:
        raise build_unknown_name_error("target class", str(value), labels_by_name)
    return labels_by_name[name]


def _resolve_sample_count(requested_count: int | None, dataset: Dataset, is_bounded: bool) -> int:
    max_count = dataset.test_size if is_bounded else MAX_SAMPLES
    if requested_count is None:
        return min(DEFAULT_SAMPLES, max_count)
    limit = f"{max_count:,}, the size of the test set" if is_bounded else f"{max_count:,}"
    check_usage(1 <= requested_count <= max_count, f"samples must be from 1 to {limit}, got {requested_count}")
    return requested_count
