"""Declares the options that several commands share, and rejects an option that is repeated by mistake."""

import logging
from collections import Counter
from collections.abc import Callable
from enum import StrEnum
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any, get_args, override

from typer import Argument, Option
from typer.core import TyperCommand

from bench.core.config import CliOption, EvaluationConfig
from bench.utils.errors import UsageError, check_range

logger = logging.getLogger(__name__)

_CONFIG_PARAMETERS = signature(EvaluationConfig).parameters


class StrictCommand(TyperCommand):
    """A command that rejects a second occurrence of an option that is not repeatable, instead of using the last."""

    @override
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, occurrences = self.make_parser(ctx).parse_args(list(args))
        for parameter, count in Counter(occurrences).items():
            if count > 1 and not parameter.multiple:
                names = " or ".join([*parameter.opts, *parameter.secondary_opts])
                raise UsageError(f"{names} must be given at most once, got it {count} times")
        return super().parse_args(ctx, args)


def _get_cli_option(name: str) -> CliOption:
    return next(item for item in get_args(_CONFIG_PARAMETERS[name].annotation) if isinstance(item, CliOption))


def build_option(name: str) -> Any:
    """Return the Typer option for the field `name` of `EvaluationConfig`."""
    option = _get_cli_option(name)
    return Option(*option.flags, metavar=option.metavar, help=option.help)


def add_config_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replace the `**options` of `command` with an option for each field of `EvaluationConfig`."""
    parameters = []
    for name, parameter in _CONFIG_PARAMETERS.items():
        option = _get_cli_option(name)
        default = [parameter.default] if option.type == list[str] else parameter.default
        if option.is_required:
            default = Parameter.empty
        annotation = Annotated[option.type, build_option(name)]  # type: ignore[name-defined]
        parameters.append(Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation))
    *output_parameters, _ = signature(command).parameters.values()
    command.__signature__ = Signature([*parameters, *output_parameters])  # type: ignore[attr-defined]
    return command


def parse_min_accuracy(text: str | None) -> float | None:
    """Parse the value of `--fail-under`, such as 30 or 30%.

    Raises:
        UsageError: If `text` is not a number from 0 to 100.
    """
    if text is None:
        return None
    try:
        percentage = float(text.strip().removesuffix("%"))
    except ValueError:
        raise UsageError(f"--fail-under must be a percentage such as 30 or 42.5, got {text!r}") from None
    check_range("--fail-under", percentage, at_least=0, at_most=100)
    if 0 < percentage < 1 and "%" not in text:
        logger.warning("Warning: --fail-under is in percent, so %s is not %g%%.", text, 100 * percentage)
    return percentage


class OutputFormat(StrEnum):
    """The values of `--format`."""

    table = "table"
    csv = "csv"
    json = "json"
    markdown = "markdown"
    latex = "latex"
    html = "html"


class RowSubject(StrEnum):
    """The values of `--by`."""

    attack = "attack"
    model = "model"


class PluginCategory(StrEnum):
    """The arguments of `bench list`."""

    attacks = "attacks"
    targets = "targets"
    suites = "suites"
    datasets = "datasets"
    judges = "judges"
    recipes = "recipes"


OutputDirectoryOption = Annotated[Path, build_option("out")]
JudgeOption = Annotated[str | None, build_option("judge")]
DatasetOption = Annotated[str, build_option("dataset")]
CsvOption = Annotated[Path | None, build_option("csv")]
DeviceOption = Annotated[str, build_option("device")]
TargetOption = Annotated[str, Option(metavar="MODEL", help="The model, as for `bench run`.")]
RecordedTargetOption = Annotated[
    str | None, Option(metavar="FILE.py:FUNCTION", help="The run's model, if it is a custom one.")
]
RunIdArgument = Annotated[str, Argument(help="A run's id, or a prefix of it.")]
EpsOption = Annotated[str | None, Option(metavar="RADIUS", help="For pixels in [0, 1]: 0.3, 8/255.")]
FormatOption = Annotated[
    OutputFormat | None,
    Option("--format", case_sensitive=False, help="By default, inferred from the suffix of --output."),
]
OutputFileOption = Annotated[Path | None, Option(metavar="FILE", help="Write here, not to standard output.")]
ChartsOption = Annotated[
    Path | None, Option(metavar="FILE.png", help="Also plot robust accuracy against eps, and success against cost.")
]
FailUnderOption = Annotated[
    str | None,
    Option(metavar="PERCENT", help="Exit with status 3 if a model's robust accuracy is lower, or is unreliable."),
]
