"""Computes the shards of one job and keeps them on disk, so that an interrupted job resumes."""

import logging
import math
import shutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from rich.progress import Progress

from bench.evaluation.job import Job
from bench.evaluation.shards import COST_NAMES, Shard
from bench.storage import arrays

logger = logging.getLogger(__name__)


@dataclass
class ShardStore:
    """The shards of a job.

    Attributes:
        job: The job.
        directory: The directory of the shards. The caller must hold the lock of its run.
        run_shards: Takes shard indices, and yields the index and the result of each.
        progress: The progress display.
    """

    job: Job
    directory: Path
    run_shards: Callable[[Sequence[int]], Iterable[tuple[int, Shard]]]
    progress: Progress
    _replayed_indices: set[int] = field(default_factory=set, init=False)
    _has_restarted: bool = field(default=False, init=False)

    @property
    def paths(self) -> list[Path]:
        """The file of each shard, whether or not it exists."""
        return [self.directory / f"{index}.npz" for index in range(math.ceil(self.job.samples / self.job.shard_size))]

    def remove_shards(self) -> None:
        """Remove the directory."""
        shutil.rmtree(self.directory, ignore_errors=True)

    def start_rerun(self) -> None:
        """Remove the stored shards, unless an interrupted `--rerun` wrote them."""
        marker_path = self.directory / "rerun"
        if not marker_path.exists():
            self.remove_shards()
            self.directory.mkdir()
            marker_path.touch()

    def replay_shard(self, index: int) -> Path:
        """Compute and store the shard `index`, and return its file. If it has changed, remove the other shards."""
        paths = self.paths
        if index in self._replayed_indices:
            return paths[index]
        task = self.progress.add_task(f"replaying {self.job.label}", total=None)
        ((_, shard),) = self.run_shards([index])
        self.progress.remove_task(task)
        other_paths = [path for path in paths if path != paths[index] and path.exists()]
        values = {name: value for name, value in shard.items() if name != "seconds"}
        if not (paths[index].exists() and arrays.contains_arrays(paths[index], values)):
            if other_paths:
                logger.warning("%s: a replay does not reproduce the stored shards; starting again.", self.job.label)
            for path in other_paths:
                path.unlink()
            self._has_restarted = True
            self.directory.mkdir(exist_ok=True)
            arrays.write_arrays(paths[index], shard)
        self._replayed_indices.add(index)
        return paths[index]

    def remove_invalid_shards(self, *, replay: bool) -> None:
        """Remove the corrupt shards. With `replay`, remove all if the first or the last is not reproduced."""
        for path in self.paths:
            if path.exists() and not arrays.check_intact(path):
                path.unlink()
        for select_index in (min, max):
            stored_indices = [index for index, path in enumerate(self.paths) if path.exists()]
            if replay and stored_indices:
                self.replay_shard(select_index(stored_indices))

    def complete_shards(self, arrays_path: Path) -> dict[str, float]:
        """Compute the missing shards, concatenate all shards into `arrays_path`, and return their total cost."""
        job, paths = self.job, self.paths
        self.directory.mkdir(exist_ok=True)
        missing_indices = [index for index, path in enumerate(paths) if not path.exists()]
        stored_count = len(paths) - len(missing_indices)
        if stored_count > 0 and not self._has_restarted:
            logger.info("%s: resuming with %s of %s shards done.", job.label, stored_count, len(paths))
        completed_count = min(stored_count * job.shard_size, job.samples)
        task = self.progress.add_task(job.label, total=job.samples, completed=completed_count)
        for index, shard in self.run_shards(missing_indices):
            arrays.write_arrays(paths[index], shard)
            self.progress.advance(task, len(shard["labels"]))
        arrays.concatenate_shards(paths, arrays_path, job.samples)
        self.progress.remove_task(task)
        totals = np.sum([arrays.read_arrays(path, *COST_NAMES) for path in paths], axis=0)
        return dict(zip(COST_NAMES, totals, strict=True))
