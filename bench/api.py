"""The public functions of `bench`, which return their rows as DataFrames."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args

from torch import Tensor, nn

from bench.analysis import selection
from bench.analysis.rows import Row
from bench.core.config import DEFAULT_OUTPUT_DIRECTORY, DatasetInput, EvaluationConfig
from bench.data.loading import load_dataset
from bench.evaluation import epsilons, exports, planning, submissions, verification
from bench.evaluation.evaluator import EvaluationResult, evaluate
from bench.evaluation.submissions import SubmissionAttack
from bench.reporting.formats import format_csv
from bench.reporting.output import build_records, ensure_text_path
from bench.storage import run_directory
from bench.utils.errors import check_usage
from bench.utils.files import write_text

if TYPE_CHECKING:
    import pandas as pd


def _expand_config_parameters[**Parameters, Result](
    config_type: Callable[Parameters, EvaluationConfig],
) -> Callable[[Callable[[EvaluationConfig], Result]], Callable[Parameters, Result]]:
    """Turn a function of a configuration into a function of its fields, for callers, `help` and type checkers."""
    parameters = [
        parameter.replace(annotation=get_args(parameter.annotation)[0])  # The type, without its `CliOption`.
        for parameter in inspect.signature(config_type).parameters.values()
    ]

    def decorate(function: Callable[[EvaluationConfig], Result]) -> Callable[Parameters, Result]:
        @wraps(function)
        def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
            return function(config_type(*args, **kwargs))

        call.__signature__ = inspect.signature(function).replace(parameters=parameters)  # type: ignore[attr-defined]
        return call

    return decorate


@_expand_config_parameters(EvaluationConfig)
def run(config: EvaluationConfig) -> "pd.DataFrame":
    """Run attacks against one or more targets, as `bench run` does.

    The parameters are the options of `bench run`. `attack` is a spec such as "pgd:steps=40", a `bench.Attack`, or a
    list of them. `target` is a spec, an `nn.Module`, a list of them, or a dict from display names to them.

    Returns:
        One row for each target, attack and eps, in that order. eps increases.

    Raises:
        UsageError: If an option is invalid.
        BenchError: If an attack fails, after the other attacks have run and are stored.
    """
    return _build_result_frame(run_evaluation(config))


def run_evaluation(config: EvaluationConfig, *, needs_robust_accuracy: bool = False) -> EvaluationResult:
    """Call `evaluate`, and write the rows to `config.csv` if it is set."""
    csv_path = None if config.csv is None else ensure_text_path("--csv", Path(config.csv))
    result = evaluate(config, needs_robust_accuracy=needs_robust_accuracy)
    if csv_path and result.rows:
        write_text(csv_path, format_csv(build_records(result.rows)))
    return result


def score(
    file: Path | str, dataset: DatasetInput, target: str | nn.Module = "robust", **options: Any
) -> "pd.DataFrame":
    """Score the images in a `.npy` file, as `bench score` does.

    Args:
        file: The file, with one adversarial image for each of the first N test images.
        dataset: The dataset, as `run` takes it.
        target: A target spec or an `nn.Module`.
        **options: The options of `run`, except `samples`, `target_class` and `refit`.

    Returns:
        The result row.

    Raises:
        UsageError: If `file` or an option is invalid.
    """
    attack = load_submission(Path(file), dataset, options.get("norm"), options.get("eps"), options.get("image_size"))
    return run(attack, dataset, target, samples=len(attack.images), **options)


def load_submission(
    path: Path, dataset_input: DatasetInput, norm: str | None, eps: float | str | None, image_size: int | None = None
) -> SubmissionAttack:
    """Return an attack that returns the images in the `.npy` file at `path`.

    Args:
        path: The file.
        dataset_input: The dataset whose test images were perturbed.
        norm: The norm of the threat model. None selects linf.
        eps: The perturbation bound. None selects the dataset's default.
        image_size: The size to which the test images were resized and cropped, if any.
    """
    dataset = load_dataset(dataset_input, image_size)
    threat = planning.parse_norm(norm) or "linf"
    epsilon = epsilons.get_default_eps(threat, dataset) if eps is None else planning.parse_eps(eps, threat, dataset)
    return SubmissionAttack(path.name, submissions.read_submission(path.expanduser(), dataset, threat, epsilon), threat)


def verify(
    run_id: str,
    *,
    out: Path | str = DEFAULT_OUTPUT_DIRECTORY,
    judge: str | None = None,
    target: str | nn.Module | None = None,
    device: str = "auto",
) -> "pd.DataFrame":
    """Rescore the stored images of a run, as `bench verify` does.

    Args:
        run_id: The run id, or a unique prefix of it.
        out: The output directory that contains the run.
        judge: The name of the judge. None selects the dataset's default.
        target: The model that the run attacked, if it is not a registered target.
        device: The device to score on.

    Returns:
        The run's row under `judge`.

    Raises:
        UsageError: If an argument is invalid.
        BenchError: If the stored images do not match the run's record.
    """
    return _build_frame(build_records([verification.verify_run(run_id, Path(out), judge, target, str(device))]))


def leaderboard(
    out: Path | str = DEFAULT_OUTPUT_DIRECTORY,
    *,
    by: Literal["attack", "model"] = "attack",
    dataset: str | None = None,
    target: str | Sequence[str] | None = None,
    attack: str | Sequence[str] | None = None,
    where: str | Sequence[str] | Mapping[str, object] = (),
    sort: str | None = None,
) -> "pd.DataFrame":
    """Rank the stored runs, as `bench leaderboard --format csv` does.

    Args:
        out: The output directory that contains the runs.
        by: "attack" for a row for each run, or "model" for a row for each model and threat model.
        dataset: The name of the only dataset to include.
        target: The names of the only targets to include.
        attack: The names of the only attacks to include.
        where: `COLUMN=VALUE` conditions, or a dict from each column to a value or a list of alternatives.
        sort: The column that orders the runs under each threat model. None puts the best attack first.

    Raises:
        UsageError: If there is no finished run, or if an argument is invalid or matches no run.
    """
    check_usage(by in ("attack", "model"), f"by must be 'attack' or 'model', got {by!r}")
    check_usage(by == "attack" or sort is None, "sort does not apply with by='model'")
    conditions = selection.format_conditions({"dataset": dataset, "target": target, "attack": attack})
    if isinstance(where, Mapping):
        conditions += selection.format_conditions(
            {name: "" if value is None else value for name, value in where.items()}
        )
    else:
        conditions += [where] if isinstance(where, str) else where
    rows = selection.sort_rows(selection.load_rows(Path(out).expanduser(), conditions), sort, None)
    return _build_frame(build_records(rows, by_model=by == "model"))


def load_examples(run_id: str, out: Path | str = DEFAULT_OUTPUT_DIRECTORY) -> dict[str, Tensor]:
    """Load the images of a stored run and its result on each, as `bench export` writes them to a `.pt` file.

    Args:
        run_id: The run id, or a unique prefix of it.
        out: The output directory that contains the run.

    Returns:
        CPU tensors with one entry for each image: `images` (NCHW float32 in [0, 1]), `labels`, `targets`,
        `predictions`, `clean_predictions`, `success`, `violation`, `distance` and, if the run has a judge, `accepted`.

    Raises:
        UsageError: If there is no such run.
        BenchError: If its files are corrupt.
    """
    return exports.load_examples(run_directory.find_run(Path(out).expanduser(), run_id))


def _build_result_frame(result: EvaluationResult) -> "pd.DataFrame":
    if result.failures:
        raise result.failures[0]
    return _build_frame(build_records(result.rows))


def _build_frame(records: Sequence[Mapping[str, object]]) -> "pd.DataFrame":
    import pandas as pd

    numeric_columns = [name for name in records[0] if Row.__annotations__.get(name) in (float | None, int | None)]
    cells = [[math.nan if value is None else value for value in record.values()] for record in records]
    return pd.DataFrame(cells, columns=list(records[0])).astype(dict.fromkeys(numeric_columns, float))
