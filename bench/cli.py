"""The command line. It parses options and prints results, and each command imports only what it needs."""

import shutil
import sys
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer
from typer import Argument, Option

from bench.cli_options import (
    ChartsOption,
    CsvOption,
    DatasetOption,
    EpsOption,
    FailUnderOption,
    FormatOption,
    JudgeOption,
    OutputFileOption,
    OutputFormat,
    PluginCategory,
    RecordedTargetOption,
    RowSubject,
    RunIdArgument,
    StrictCommand,
    TargetOption,
    add_config_options,
    build_option,
    parse_min_accuracy,
)
from bench.cli_options import DeviceOption as DeviceOption
from bench.cli_options import OutputDirectoryOption as OutputDirectoryOption
from bench.core.config import DEFAULT_OUTPUT_DIRECTORY, EvaluationConfig
from bench.utils.diagnostics import show_diagnostics
from bench.utils.errors import BenchError, UsageError, check_usage

if TYPE_CHECKING:
    from bench.analysis.rows import Row

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)

MIN_TERMINAL_WIDTH = 80
THRESHOLD_EXIT_STATUS = 3


def _print_to_stderr(message: str) -> None:
    print(message, file=sys.stderr)


def _get_output_width() -> int:
    """Return the text width of standard output. Lines written to a pipe do not wrap."""
    from bench.reporting.output import UNWRAPPED_WIDTH

    return max(shutil.get_terminal_size().columns, MIN_TERMINAL_WIDTH) if sys.stdout.isatty() else UNWRAPPED_WIDTH


@app.callback(invoke_without_command=True)
def handle_global_options(
    context: typer.Context, version: Annotated[bool, Option("--version", help="Print the version.")] = False
) -> None:
    """Compare adversarial attacks on a classifier by success rate, threat model and cost."""
    if version:
        from importlib import metadata

        print(f"bench {metadata.version('bench')}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())


@app.command(cls=StrictCommand)
@add_config_options
def run(
    *,
    output_format: FormatOption = None,
    output: OutputFileOption = None,
    charts: ChartsOption = None,
    fail_under: FailUnderOption = None,
    **options: Any,
) -> None:
    """Run attacks against one or more classifiers, and print their leaderboard."""
    _run_and_print(EvaluationConfig(**options), output_format, output, charts, parse_min_accuracy(fail_under))


def _run_and_print(
    config: EvaluationConfig,
    output_format: OutputFormat | None = None,
    output: Path | None = None,
    charts: Path | None = None,
    min_accuracy: float | None = None,
) -> None:
    from bench import api
    from bench.reporting.model_tables import build_model_tables
    from bench.reporting.output import build_output_writer
    from bench.reporting.tables import Table, build_leaderboards, build_published_tables

    write_output = build_output_writer(output_format, output, charts, config.output_directory, _get_output_width())
    rows, failures, suite = api.run_evaluation(config, needs_robust_accuracy=min_accuracy is not None)
    bounded_rows = [row for row in rows if not row.is_unrestricted]

    def build_tables() -> list[Table]:
        if suite and any(row.title for row in rows):
            tables = build_published_tables(rows, suite.note)
        else:
            tables = build_leaderboards(rows)
        if len({(row.target, row.target_hash) for row in bounded_rows}) > 1:
            tables += build_model_tables(rows)
        return tables

    errors: list[Exception] = [*failures]
    try:
        if rows:
            write_output(rows, build_tables)
    except (BenchError, OSError) as error:
        if not failures:
            raise
        errors.append(error)  # A failed attack may be its cause, and determines the exit status.
    for failure in errors:
        _print_to_stderr(f"Error: {failure}")
    status = _check_threshold(rows, min_accuracy) if bounded_rows else 0
    raise typer.Exit(1 if failures else status)


def _check_threshold(rows: Sequence["Row"], min_accuracy: float | None) -> int:
    """Print each reason why `rows` fail `--fail-under`, and return the exit status."""
    from bench.reporting.model_tables import list_threshold_failures

    messages = [] if min_accuracy is None else list_threshold_failures(rows, min_accuracy)
    for message in messages:
        _print_to_stderr(f"Failed: {message}")
    return THRESHOLD_EXIT_STATUS if messages else 0


@app.command(cls=StrictCommand)
def leaderboard(
    out: OutputDirectoryOption = Path(DEFAULT_OUTPUT_DIRECTORY),
    dataset: Annotated[str | None, Option(metavar="NAME", help="Only this data set.")] = None,
    target: Annotated[list[str] | None, Option(metavar="NAME", help="Only this target. Repeatable.")] = None,
    attack: Annotated[list[str] | None, Option(metavar="NAME", help="Only this attack. Repeatable.")] = None,
    where: Annotated[
        list[str] | None, Option(metavar="COLUMN=VALUE", help="Only these rows, by any column. Repeatable.")
    ] = None,
    sort: Annotated[str | None, Option(metavar="COLUMN", help="Rates descending, other columns ascending.")] = None,
    group: Annotated[str | None, Option(metavar="COLUMN", help="A table for each value, such as of access.")] = None,
    by: Annotated[RowSubject, Option(case_sensitive=False, help="What each row describes.")] = RowSubject.attack,
    matrix: Annotated[bool, Option("--matrix", help="Show attacks against targets.")] = False,
    output_format: FormatOption = None,
    output: OutputFileOption = None,
    charts: ChartsOption = None,
    fail_under: FailUnderOption = None,
) -> None:
    """Rank the stored runs, or the models that they attacked."""
    from bench.analysis import filters, selection
    from bench.reporting import matrices, model_tables, tables
    from bench.reporting.output import build_output_writer

    by_model, min_accuracy = by is RowSubject.model, parse_min_accuracy(fail_under)
    check_usage(not (by_model and (sort or group or matrix)), "--sort, --group and --matrix do not apply to --by model")
    write_output = build_output_writer(output_format, output, charts, out, _get_output_width(), by_model=by_model)
    conditions = selection.format_conditions({"dataset": dataset or None, "target": target, "attack": attack})
    rows = selection.sort_rows(selection.load_rows(out.expanduser(), [*conditions, *(where or [])]), sort, group)

    def build_tables() -> list[tables.Table]:
        if by_model:
            return model_tables.build_model_tables(rows)
        if matrix:
            return matrices.build_matrices(rows)
        return tables.build_leaderboards(rows, filters.parse_column(group) if group else None, keep_order=True)

    write_output(rows, build_tables)
    raise typer.Exit(_check_threshold(rows, min_accuracy))


@app.command("list", cls=StrictCommand)
def list_plugins(category: Annotated[PluginCategory | None, Argument(help="By default, all of them.")] = None) -> None:
    """List the attacks, targets and other plugins that are installed."""
    if category:
        _print_summaries(category, indent="")
        return
    for listed_category in PluginCategory:
        print(f"{listed_category}:")
        _print_summaries(listed_category, indent="  ")


def _print_summaries(category: PluginCategory, indent: str) -> None:
    from bench.plugins import registry

    if category is PluginCategory.suites:
        from bench.plugins.suites import list_built_in_suites, load_suite

        summaries = {name: load_suite(name).description for name in list_built_in_suites()}
    else:
        entry_points = registry.list_entry_points(cast("registry.PluginType", category.value))
        summaries = {name: registry.read_summary(entry_point) for name, entry_point in entry_points.items()}
    name_width = max(map(len, summaries), default=0)
    for name, summary in summaries.items():
        print(f"{indent}{name:{name_width}}  {summary}".rstrip())


@app.command(cls=StrictCommand)
def show(
    run_id: RunIdArgument,
    out: OutputDirectoryOption = Path(DEFAULT_OUTPUT_DIRECTORY),
    output: Annotated[Path | None, Option(metavar="FILE.png", help="By default, in the run's directory.")] = None,
    pairs: Annotated[bool, Option("--pairs", help="Plot a heatmap of success by source and target class.")] = False,
    judge: JudgeOption = None,
) -> None:
    """Plot a run's images, with their labels, predictions and the judge's results."""
    from bench.reporting import run_figures
    from bench.storage import run_directory

    directory = run_directory.find_run(out.expanduser(), run_id)
    default_name = "pairs.png" if pairs else "examples.png"
    path = output.expanduser() if output else directory.path / default_name
    print(run_figures.save_run_figure(directory, path, judge, pairs=pairs))


@app.command(cls=StrictCommand)
def verify(
    run_id: RunIdArgument,
    out: OutputDirectoryOption = Path(DEFAULT_OUTPUT_DIRECTORY),
    judge: JudgeOption = None,
    target: RecordedTargetOption = None,
    device: DeviceOption = "auto",
) -> None:
    """Score a run's stored images again, with the target and a judge."""
    from bench.evaluation import verification
    from bench.reporting import formats, tables

    row = verification.verify_run(run_id, out, judge, target, device)
    print(formats.format_text(tables.build_leaderboards([row]), _get_output_width()), end="")


@app.command(cls=StrictCommand)
def check(
    attack: Annotated[str, Argument(metavar="SPEC", help="A name or FILE.py:Class, with any settings.")],
    dataset: Annotated[str, Option(metavar="NAME", help="One of `bench list datasets`.")] = "mnist",
    device: DeviceOption = "auto",
) -> None:
    """Run conformance checks on an attack, against a weak model."""
    from bench.evaluation import conformance

    has_failure = False
    results = conformance.check_attack(attack, dataset, device)
    for threat_model, group in groupby(results, lambda result: result.threat_model):
        print(f"{threat_model}:")
        for _, name, error_message in group:
            if error_message:
                print(f"  FAIL  {name}: {error_message}")
                has_failure = True
            else:
                print(f"  ok    {name}")
    raise typer.Exit(1 if has_failure else 0)


@app.command(cls=StrictCommand)
def export(
    run_id: RunIdArgument,
    output: Annotated[
        Path, Option(metavar="PATH", help="A .npy, .npz or .pt file, or a directory for PNG files.")
    ] = Path("attack.npy"),
    out: OutputDirectoryOption = Path(DEFAULT_OUTPUT_DIRECTORY),
    force: Annotated[bool, Option("--force", help="Replace existing files that have other content.")] = False,
    target: RecordedTargetOption = None,
    device: DeviceOption = "auto",
) -> None:
    """Write a run's images, and say how many stop being adversarial at 8 bits."""
    from bench.evaluation import exports

    print(exports.export_run(run_id, out, output, force=force, target_spec=target, device_name=device))


@app.command(cls=StrictCommand)
def score(
    file: Annotated[
        Path, Argument(metavar="FILE.npy", help="An adversarial image for each of the first N test images.")
    ],
    dataset: DatasetOption,
    target: TargetOption = "robust",
    eps: EpsOption = None,
    norm: Annotated[str, Option(metavar="linf|l2|l1|l0")] = "linf",
    eot: Annotated[int | None, build_option("eot")] = None,
    device: DeviceOption = "auto",
    out: OutputDirectoryOption = Path(DEFAULT_OUTPUT_DIRECTORY),
    csv: CsvOption = None,
    judge: JudgeOption = None,
    image_size: Annotated[int | None, build_option("image_size")] = None,
    class_map: Annotated[Path | None, build_option("class_map")] = None,
    batch_size: Annotated[int | None, build_option("batch_size")] = None,
) -> None:
    """Score adversarial images that were generated elsewhere, as an untargeted attack."""
    from bench.api import load_submission

    attack = load_submission(file, dataset, norm, eps, image_size)
    config = EvaluationConfig(
        attack,
        dataset,
        target,
        samples=len(attack.images),
        eps=eps,
        norm=norm,
        eot=eot,
        device=device,
        out=out,
        csv=csv,
        judge=judge,
        image_size=image_size,
        class_map=class_map,
        batch_size=batch_size,
    )
    _run_and_print(config)


@app.command(cls=StrictCommand)
def train(
    recipe: Annotated[
        str, Argument(help="A name from `bench list recipes`, with any settings: mnist/robust:epochs=2.")
    ],
    out: Annotated[Path, Option(metavar="DIR", help="The directory for checkpoints and weights.")] = Path("trained"),
    device: DeviceOption = "auto",
    force: Annotated[bool, Option("--force", help="Replace existing weights that are different.")] = False,
) -> None:
    """Train a target, judge or GAN. After an interruption, the same command resumes."""
    from bench.training import trainer
    from bench.utils import weights

    path = trainer.train_recipe(recipe, out.expanduser(), device, force=force)
    for name, value in weights.read_card(path)["figures"].items():
        _print_to_stderr(f"{name}: {value:.2f}")
    print(path)


def main(application: typer.Typer = app, name: str = "bench") -> None:
    """Run the command in `sys.argv` and exit. An error that the user can act on is printed as one line.

    Args:
        application: The Typer application.
        name: The program name in usage messages.
    """
    try:
        with show_diagnostics():
            sys.exit(application(prog_name=name, standalone_mode=False))
    except typer.TyperException as error:
        failure: Exception = UsageError(" ".join(error.format_message().split()))
    except (BenchError, OSError) as error:
        failure = error
    _print_to_stderr(f"Error: {failure}")
    sys.exit(getattr(failure, "exit_status", 1))
