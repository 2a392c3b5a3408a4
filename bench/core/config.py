"""The options of a run, declared once for the command line, the Python API and suites."""

import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from bench.utils.errors import UsageError, check_usage

if TYPE_CHECKING:
    import torch
    from pydantic import TypeAdapter

    from bench.core.attack import Attack
    from bench.core.dataset import Dataset

    AttackInput = str | Attack | type[Attack] | Sequence[str | Attack | type[Attack]] | None
    TargetInput = str | Path | Callable[[torch.Tensor], object]
    TargetsInput = TargetInput | Sequence[TargetInput] | Mapping[str, TargetInput]
    DatasetInput = str | Path | Dataset | torch.utils.data.Dataset[Any] | Sequence[Any] | Mapping[str, Any]
    DeviceInput = str | torch.device
    EpsInput = float | str | Sequence[float | str] | None
else:  # The command line starts without torch. `plan_jobs` checks these values.
    AttackInput = TargetInput = TargetsInput = DatasetInput = DeviceInput = EpsInput = Any

DEFAULT_OUTPUT_DIRECTORY = "results"
MAX_NAME_LENGTH = 200


class CliOption(NamedTuple):
    """How the command line declares a field.

    Attributes:
        type: The type that the command line parses, which may be narrower than the field's.
        metavar: The placeholder for the value in `--help`.
        help: The description in `--help`.
        flags: The option's names, if they do not follow from the field's.
        is_required: Whether the command line ignores the field's default.
    """

    type: Any
    metavar: str | None
    help: str
    flags: tuple[str, ...] = ()
    is_required: bool = False


@cache
def _build_validator(field_type: Any) -> "TypeAdapter[Any]":
    from pydantic import TypeAdapter  # Importing it at the top would double the time of `bench --help`.

    return TypeAdapter(field_type)


@dataclass(frozen=True, kw_only=True)
class AttackOptions:
    """The options that a suite may set for each attack. None selects the default of the attack or the dataset.

    Each field is described by the `help` of its `CliOption`.
    """

    eps: Annotated[
        EpsInput,
        CliOption(list[str] | None, "EPS", "The bound, for pixels in [0, 1]: 8/255, or a list: 0.1,0.2,0.3."),
    ] = None
    norm: Annotated[str | None, CliOption(str | None, "linf|l2|l1|l0", "The default depends on the attack.")] = None
    targeted: Annotated[
        bool | None, CliOption(bool | None, None, "The default depends on the attack.", ("--targeted/--untargeted",))
    ] = None
    max_passes: Annotated[int | None, CliOption(int | None, "N", "Stop an attack at N passes per image.")] = None
    eot: Annotated[int | None, CliOption(int | None, "N", "Average a randomized target over N passes.")] = None

    def __post_init__(self) -> None:
        """Convert each field to its type with pydantic.

        Raises:
            UsageError: If a value cannot be converted.
        """
        from pydantic import ValidationError

        for field in fields(self):
            value = getattr(self, field.name)
            field_type: Any = field.type
            try:
                object.__setattr__(self, field.name, _build_validator(field_type).validate_python(value))
            except ValidationError as error:
                expected = error.errors()[0]["msg"].replace("Input should", "must").partition(",")[0]
                raise UsageError(f"{field.name} {expected}, got {value!r}") from None

    def get_attack_options(self) -> dict[str, Any]:
        """Return the fields of `AttackOptions` that are set."""
        values = {field.name: getattr(self, field.name) for field in fields(AttackOptions)}
        return {name: value for name, value in values.items() if value is not None}


@dataclass(frozen=True)
class EvaluationConfig(AttackOptions):
    """The options of `bench run` and the parameters of `bench.run`, both of which are generated from these fields.

    The constructor checks types. `plan_jobs` checks the values, whose ranges depend on the attacks and the dataset.
    """

    attack: Annotated[
        AttackInput,
        CliOption(list[str] | None, "SPEC", "A name or FILE.py:Class, with any settings: pgd:steps=40. Repeatable."),
    ] = ()
    dataset: Annotated[
        DatasetInput,
        CliOption(str, "NAME", "A name, a directory of classes, FILE.npz or FILE.py:FUNCTION.", is_required=True),
    ] = ""
    target: Annotated[
        TargetsInput,
        CliOption(
            list[str],
            "MODEL",
            "A name, FILE.py:FUNCTION, timm:NAME, hf:NAME, robustbench:NAME, or a .pt2 or .onnx file. Repeatable.",
        ),
    ] = "robust"
    _: KW_ONLY
    name: Annotated[
        str | list[str] | None, CliOption(list[str] | None, "NAME", "The display name of each --target, in order.")
    ] = None
    target_class: Annotated[
        int | str | None,
        CliOption(str | None, "CLASS", "One target class for all images, by name or index."),
    ] = None
    suite: Annotated[str | Path | None, CliOption(str | None, "NAME", "One of `bench list suites`, or FILE.toml.")] = (
        None
    )
    samples: Annotated[int | None, CliOption(int | None, "N", "N test images.  [default: all, up to 10000]")] = None
    image_size: Annotated[int | None, CliOption(int | None, "N", "Resize and crop each image to N x N.")] = None
    class_map: Annotated[
        str | Path | Mapping[Any, Any] | None,
        CliOption(Path | None, "FILE", "The model output of each class, as CSV or JSON."),
    ] = None
    batch_size: Annotated[
        int | None, CliOption(int | None, "N", "Images attacked at a time.  [default: 250, fewer if large]")
    ] = None
    seed: Annotated[int, CliOption(int, "N", "Seeds the attack, the targets and any new fit.")] = 0
    device: Annotated[DeviceInput, CliOption(str, "auto|cpu|cuda[:N]|mps", "auto selects a GPU if available.")] = "auto"
    workers: Annotated[int | None, CliOption(int | None, "N", "Local worker processes, one per GPU.")] = None
    scheduler: Annotated[str | None, CliOption(str | None, "ADDRESS", "Use this Dask cluster's workers.")] = None
    out: Annotated[str | Path, CliOption(Path, "DIR", "The output directory for runs.")] = DEFAULT_OUTPUT_DIRECTORY
    csv: Annotated[str | Path | None, CliOption(Path | None, "FILE", "Also write the rows as CSV.")] = None
    refit: Annotated[bool, CliOption(bool, None, "Ignore cached and bundled fits.", ("--refit",))] = False
    rerun: Annotated[bool, CliOption(bool, None, "Run again, even if the run is stored.", ("--rerun",))] = False
    judge: Annotated[
        str | None, CliOption(str | None, "NAME", "panel, or dinov2: the default for generators on cifar10.")
    ] = None

    @property
    def output_directory(self) -> Path:
        """`out` as a path, with `~` expanded."""
        return Path(self.out).expanduser()

    def list_attacks(self) -> list[Any]:
        """Return `attack` as a list, whether it is one attack, a sequence or None."""
        if isinstance(self.attack, Sequence) and not isinstance(self.attack, str):
            return list(self.attack)
        return [] if self.attack is None else [self.attack]

    def get_only_target(self) -> TargetInput:
        """Return the model of a configuration that has one target."""
        ((_, target),) = self.list_targets()
        return target

    def list_targets(self) -> list[tuple[str | None, TargetInput]]:
        """Return the display name, if there is one, and the model of each target.

        Raises:
            UsageError: If there is no target, or not exactly one distinct name for each.
        """
        names: list[Any] = [self.name] if isinstance(self.name, str) else list(self.name or [])
        targets: list[Any] = [self.target]
        if isinstance(self.target, Mapping):
            check_usage(not names, "pass the names as the keys of target or as name, not both")
            names, targets = list(self.target), list(self.target.values())
        elif isinstance(self.target, list | tuple):
            targets = list(self.target)
        check_usage(bool(targets), f"target must have at least one model, got {self.target!r}")
        if not names:
            return [(None, target) for target in targets]
        check_usage(
            len(names) == len(targets),
            f"--name must be given once for each --target, got {len(names)} for {len(targets)}",
        )
        for name in names:
            check_usage(
                isinstance(name, str) and 0 < len(name.strip()) <= MAX_NAME_LENGTH,
                f"a target's name must be a string of 1 to {MAX_NAME_LENGTH} characters, got {reprlib.repr(name)}",
            )
        names = [name.strip() for name in names]
        for name in names:
            check_usage(names.count(name) == 1, f"each target needs its own name, got {name!r} more than once")
        return list(zip(names, targets, strict=True))
