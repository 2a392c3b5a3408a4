"""`bench export` and `bench.load_examples`: a run's images and per-image results, for other programs."""

import csv
import filecmp
import logging
import shutil
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from bench.core.dataset import Dataset
from bench.data import snapshots
from bench.data.npz import StoredArray
from bench.evaluation import rounding, submissions, verification
from bench.plugins import default_judges
from bench.storage import arrays, run_directory
from bench.storage.arrays import Array
from bench.storage.records import Record
from bench.storage.run_directory import RunDirectory
from bench.utils import devices
from bench.utils.errors import BenchError, check_usage, describe_exception
from bench.utils.files import ensure_writable_directory, ensure_writable_file

logger = logging.getLogger(__name__)

FILE_SUFFIXES = (".npy", ".npz", ".pt")
INDEX_FILE_NAME = "examples.csv"
INDEX_COLUMNS = {
    "label": "labels",
    "target": "targets",
    "prediction": "predictions",
    "clean_prediction": "clean_predictions",
    "success": "success",
    "violation": "violation",
    "distance": "distance",
    "accepted": "accepted",
}
"""The array in each column of `INDEX_FILE_NAME`, after the column `file`."""


@contextmanager
def _report_corrupt_arrays(run: RunDirectory) -> Iterator[None]:
    try:
        yield
    except (EOFError, KeyError, zipfile.BadZipFile) as error:
        raise BenchError(
            f"the arrays in {run.path} are corrupt ({describe_exception(error)}); repeat its `bench run`"
        ) from error


def _read_results(run: RunDirectory, record: Record) -> dict[str, Array]:
    """Return the per-image arrays other than `images`, with the mask of the run's judge if it has one."""
    results = dict(zip(arrays.OUTCOME_NAMES, arrays.read_arrays(run.arrays_path, *arrays.OUTCOME_NAMES), strict=True))
    if judge := default_judges.select_stored_judge(record.verdicts):
        (results["accepted"],) = arrays.read_arrays(
            run.get_judge_result_path(record.verdicts[judge].digest), "accepted"
        )
    return results


def load_examples(run: RunDirectory) -> dict[str, Tensor]:
    """Return the images and the per-image results of `run`, on the CPU.

    Raises:
        BenchError: If the run's files are corrupt.
    """
    with _report_corrupt_arrays(run):
        content = {"images": arrays.read_arrays(run.arrays_path, "images")[0]} | _read_results(run, run.read_record())
    return {name: torch.from_numpy(array) for name, array in content.items()}


def export_run(
    run_id: str, output_directory: Path, path: Path, *, force: bool, target_spec: str | None, device_name: str
) -> Path:
    """Write a run in the format that the suffix of `path` selects, and log what rounding to 8 bits loses.

    Args:
        run_id: The run id, or a unique prefix of it.
        output_directory: The directory that contains the run.
        path: A file with one of `FILE_SUFFIXES`, or a directory for PNG files.
        force: Whether to replace existing files that have other content.
        target_spec: The model that the run attacked. None uses the stored count, or a registered target.
        device_name: The device on which the model classifies the rounded images.

    Returns:
        `path`.

    Raises:
        UsageError: If an argument is invalid, or if `path` has other content and `force` is false.
        BenchError: If the run's files are corrupt.
    """
    run = run_directory.find_run(output_directory.expanduser(), run_id)
    record, destination, suffix = run.read_record(), path.expanduser(), path.suffix.lower()
    is_directory = suffix not in FILE_SUFFIXES and (not suffix or destination.is_dir())
    check_usage(
        is_directory or suffix in FILE_SUFFIXES,
        f"--output must end in {', '.join(FILE_SUFFIXES)}, or be a directory for PNG files, got {path.name!r}",
    )
    check_usage(
        suffix != ".npy" or not record.is_unrestricted,
        f"{record.label} generates its images, so they belong to no test image, as those in a .npy file must; "
        "set --output to a .npz file, a .pt file or a directory",
    )
    check_usage(
        suffix != ".npy" or record.target_class is None,
        "a run with --target-class skips test images, so it cannot be exported to a .npy file; "
        "set --output to a .npz file, a .pt file or a directory",
    )
    with _report_corrupt_arrays(run):
        dataset = None if record.is_unrestricted else snapshots.load_run_dataset(run, record)
        summary = _summarize_rounding(run, record, dataset, target_spec, devices.select_device(device_name))
        if is_directory:
            with _stage_files(destination, force=force) as directory:
                _write_png_files(run, record, dataset, directory)
        else:
            destination = ensure_writable_file(destination).resolve()
            with _stage_files(destination.parent, force=force) as directory:
                if suffix == ".pt":
                    _write_pt(run, record, directory / destination.name)
                elif suffix == ".npz":
                    _write_npz(run, record, directory / destination.name)
                else:
                    assert dataset is not None
                    chunks = ((images, batch) for _, images, batch in rounding.iterate_chunks(run, record, dataset))
                    submissions.write_submission(directory / destination.name, record, dataset, chunks)
    logger.info("%s", summary)
    return path


def _summarize_rounding(
    run: RunDirectory, record: Record, dataset: Dataset | None, target_spec: str | None, device: torch.device
) -> str:
    lost_count = 0 if record.is_unrestricted else None  # Generated images are scored at 8 bits.
    if lost_count is None and target_spec is None:
        lost_count = rounding.read_lost_count(run)
    if lost_count is None and dataset is not None:
        model = verification.load_recorded_model(record, target_spec, dataset, device)
        if model is not None:
            lost_count = rounding.count_lost_successes(run, record, dataset, model, device)
    if lost_count is None:
        return "The number of images that stop being adversarial at 8 bits is unknown."
    return f"{lost_count:,} of the {record.successes:,} adversarial images stop being adversarial at 8 bits."


@contextmanager
def _stage_files(destination: Path, *, force: bool) -> Iterator[Path]:
    """Yield a temporary directory, whose files then move to the directory `destination`. No other file is changed.

    Raises:
        UsageError: If a file would replace one with other content, and `force` is false. Then no file moves.
    """
    ensure_writable_directory(destination)
    with TemporaryDirectory(prefix=".export-", dir=destination) as name:
        yield Path(name)
        moves = [(path, destination / path.name) for path in sorted(Path(name).iterdir())]
        for source, path in moves:
            if path.exists():
                ensure_writable_file(path)
                check_usage(
                    force or filecmp.cmp(source, path, shallow=False),
                    f"{path} exists and has other content; pass --force to replace it, or set --output",
                )
                shutil.copymode(path, source)
        for source, path in moves:
            source.replace(path)


def _write_pt(run: RunDirectory, record: Record, path: Path) -> None:
    """Write the tensors of `load_examples`. The images are memory-mapped, so they need not fit in memory."""
    content = {"images": StoredArray(run.arrays_path, "images").map_file()} | _read_results(run, record)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        torch.save({name: torch.from_numpy(array) for name, array in content.items()}, path)


def _write_npz(run: RunDirectory, record: Record, path: Path) -> None:
    """Write the arrays of `load_examples`. The images are copied in chunks."""
    with zipfile.ZipFile(run.arrays_path) as source, zipfile.ZipFile(path, "w") as archive:
        with (
            source.open("images.npy") as images,
            archive.open(zipfile.ZipInfo("images.npy"), "w", force_zip64=True) as member,
        ):
            shutil.copyfileobj(images, member)
        for name, array in _read_results(run, record).items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w") as member:
                np.save(member, array)


def _write_png_files(run: RunDirectory, record: Record, dataset: Dataset | None, directory: Path) -> None:
    """Write a PNG file for each image, and `INDEX_FILE_NAME` with the results of the images before rounding."""
    file_names = [f"{index:06}.png" for index in range(record.samples)]
    for indices, images, batch in rounding.iterate_chunks(run, record, dataset):
        pixels = (255 * rounding.round_images(images, batch)).round().to(torch.uint8)
        for file_name, image in zip(file_names[indices], pixels.permute(0, 2, 3, 1).squeeze(3).numpy(), strict=True):
            Image.fromarray(image).save(directory / file_name)
    results = _read_results(run, record)
    columns = {"file": file_names} | {
        header: [_format_index_cell(value) for value in results[name].tolist()]
        for header, name in INDEX_COLUMNS.items()
        if name in results
    }
    with (directory / INDEX_FILE_NAME).open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([list(columns), *zip(*columns.values(), strict=True)])


def _format_index_cell(value: float) -> str:
    """Return an empty cell for a negative class index or a NaN distance, which mean that there is none."""
    if not value >= 0:
        return ""
    return f"{value:.7g}" if isinstance(value, float) else str(value)
