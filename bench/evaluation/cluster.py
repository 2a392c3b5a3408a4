"""Runs shards on Dask workers. A job is serialized with its code, so a worker needs none of the user's files."""

import logging
import os
import site
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from importlib.resources import files
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle
import dask
import torch
from distributed import Client, Future, LocalCluster, wait
from torch import Tensor

from bench.core.dataset import UNSPECIFIED_DATASET, Split
from bench.core.lazy_images import LazyImages
from bench.evaluation import shards
from bench.evaluation.job import Job
from bench.evaluation.shards import Shard, State
from bench.utils import devices, hashing
from bench.utils.errors import BenchError, UsageError, check_range, describe_exception

logger = logging.getLogger(__name__)


LOOPBACK = "127.0.0.1"
CONNECT_TIMEOUT_SECONDS = 10
MAX_WORKERS = 256
PENDING_SHARDS_PER_WORKER = 3
STDERR_DESCRIPTOR = 2
CPU = torch.device("cpu")
DASK_CONFIG = {"distributed.admin.large-graph-warning-threshold": "4GB"}

_shard_lock = threading.Lock()
"""Shards seed the global generators, so a worker runs one at a time, whatever its thread count."""


@dataclass
class Cluster:
    """A connection to Dask workers.

    Attributes:
        client: The Dask client.
        processes: The worker processes, if this process started them.
        device: The device that the workers run attacks on.
    """

    client: Client
    processes: Sequence[subprocess.Popen[bytes]]
    device: torch.device

    def run_shards(self, job: Job, indices: Sequence[int], state: State) -> Iterator[tuple[int, Shard]]:
        """Run shards on the workers. Dask reassigns the shards of a worker that is lost.

        Args:
            job: The job that the shards belong to.
            indices: The indices of the shards to run.
            state: The attack's fitted tensors, if it learns.

        Yields:
            The index and the result of each shard, in order of completion.

        Raises:
            BenchError: If `job` cannot be serialized, a shard fails, or all local workers exit.
        """
        # A task instead of `scatter`, so that the scheduler can recompute it if the only worker that has it exits.
        payload = self.client.submit(bytes, _serialize_job(job, state), pure=False)
        environment = _describe_environment()
        remaining_indices = iter(indices)
        pending: dict[Future[Shard], int] = {}
        try:
            while True:
                # A task and its result hold a shard's images, so only a few are pending.
                max_pending_count = PENDING_SHARDS_PER_WORKER * max(1, len(self.processes or self.client.nthreads()))
                for index in islice(remaining_indices, max(0, max_pending_count - len(pending))):
                    pixels = _read_streamed_pixels(job, index)
                    pending[self.client.submit(_run_on_worker, payload, index, pixels, environment, pure=False)] = index
                if not pending:
                    return
                for future in self._wait_for_any(list(pending)):
                    yield pending.pop(future), future.result()
        finally:
            if self.client.status == "running":
                self.client.cancel(list(pending))

    def _wait_for_any(self, futures: "list[Future[Shard]]") -> "set[Future[Shard]]":
        """Block until at least one of `futures` is done, and return those that are."""
        while True:
            try:
                with self.client.as_current():
                    return set(wait(futures, timeout=2, return_when="FIRST_COMPLETED").done)
            except TimeoutError:
                if self.processes and all(process.poll() is not None for process in self.processes):
                    raise BenchError("all workers have exited; run the same command to resume") from None


@contextmanager
def start_local_cluster(worker_count: int, device: torch.device) -> Iterator[Cluster]:
    """Start workers on this machine, bound to the loopback interface, and kill them when the block ends.

    Args:
        worker_count: The number of worker processes.
        device: The first worker's device. CUDA workers take consecutive GPUs; CPU workers divide the threads.

    Raises:
        UsageError: If `worker_count` is out of range, or exceeds the number of GPUs.
    """
    check_range("workers", worker_count, at_least=1, at_most=MAX_WORKERS)
    first_gpu_index = 0 if device.index is None else device.index
    if device.type == "cuda":
        gpu_count = torch.cuda.device_count() - first_gpu_index
        check_range("workers", worker_count, at_most=gpu_count, hint=f"each worker needs one GPU, starting at {device}")
    with ExitStack() as stack:
        stack.enter_context(dask.config.set(DASK_CONFIG))
        dashboard_options: dict[str, Any] = {
            "dashboard_address": f"{LOOPBACK}:0",
            "scheduler_kwargs": {"dashboard": False},
        }
        scheduler = stack.enter_context(
            LocalCluster(n_workers=0, host=LOOPBACK, silence_logs=logging.CRITICAL, **dashboard_options)
        )
        # Not Dask's own spawning, which runs the caller's script again and slows memory allocation.
        command = [sys.executable, "-P", "-m", "distributed.cli.dask_worker", scheduler.scheduler_address]
        command += ["--no-nanny", "--nthreads=1", "--memory-limit=0", f"--death-timeout={CONNECT_TIMEOUT_SECONDS}"]
        command += [f"--host={LOOPBACK}", "--no-dashboard", f"--dashboard-address={LOOPBACK}:0"]
        thread_count = max(1, torch.get_num_threads() // worker_count)
        processes = []
        for worker_index in range(worker_count):
            variables = os.environ | {"OMP_NUM_THREADS": str(thread_count), "DASK_LOGGING__DISTRIBUTED": "critical"}
            if device.type == "cuda":
                variables["CUDA_VISIBLE_DEVICES"] = _get_gpu_id(first_gpu_index + worker_index)
            process = stack.enter_context(subprocess.Popen(command, env=variables, stdout=STDERR_DESCRIPTOR))
            stack.callback(process.kill)
            processes.append(process)
        client = stack.enter_context(Client(scheduler, set_as_default=False))
        yield Cluster(client, processes, torch.device("cuda", 0) if device.type == "cuda" else device)


def _get_gpu_id(index: int) -> str:
    """Return the value of `CUDA_VISIBLE_DEVICES` that selects this process's GPU `index`."""
    visible_ids = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    return visible_ids[index] if any(visible_ids) else str(index)


@contextmanager
def connect_to_cluster(address: str, device_name: str) -> Iterator[Cluster]:
    """Connect to a running scheduler, and wait until it has a worker.

    Args:
        address: The scheduler's address.
        device_name: The value of `--device`, which is resolved on a worker.

    Raises:
        UsageError: If the scheduler is unreachable, or bench is not installed on its workers.
    """
    with dask.config.set(DASK_CONFIG):
        try:
            client = Client(address.strip(), timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise UsageError(f"there is no Dask scheduler at {address} ({describe_exception(error)})") from error
        with client:
            if not client.nthreads():
                logger.warning("Waiting for a worker to join %s.", address)
                while not client.nthreads():
                    time.sleep(0.5)
            if not client.submit(find_spec, "bench", pure=False).result():
                raise UsageError(f"bench is not installed on the workers of {address}")
            yield Cluster(client, [], client.submit(devices.select_device, device_name, pure=False).result())


def _list_user_modules() -> list[ModuleType]:
    """Return the imported Python modules that are neither bench's nor installed, and are still pickled by reference."""
    prefixes = [Path(directory).resolve() for directory in (sys.prefix, sys.base_prefix, site.getusersitepackages())]
    registered_names = cloudpickle.list_registry_pickle_by_value()
    modules = []
    for name, module in list(sys.modules.items()):
        attributes = getattr(module, "__dict__", {})
        if name.partition(".")[0] == "bench" or name in registered_names or attributes.get("__name__") != name:
            continue
        file = attributes.get("__file__")
        if isinstance(file, str) and file.endswith(".py"):
            path = Path(file).resolve()
            if "site-packages" not in path.parts and not any(path.is_relative_to(prefix) for prefix in prefixes):
                modules.append(module)
    return modules


def _read_streamed_pixels(job: Job, shard_index: int) -> Tensor | None:
    """Return the pixels of a shard if `job` reads them on demand, from files that a worker may lack."""
    if job.test is None or not isinstance(job.test.pixels, LazyImages):
        return None
    return job.test.pixels[job.get_shard_slice(shard_index)]


def _replace_pixels(job: Job, pixels: Tensor, start: int) -> Job:
    """Return `job` with only the images `pixels`, of which the first has the index `start`."""
    images = LazyImages(lambda index: pixels[index - start], torch.arange(job.samples), job.dataset.shape)
    return replace(job, test=Split(images, job.labels))


def _serialize_job(job: Job, state: State) -> bytes:
    """Pickle `job` and `state` on the CPU, with the code of the user's modules, but not the user's images."""
    if job.dataset.is_custom and job.test is not None:
        dataset = replace(job.dataset, load=UNSPECIFIED_DATASET.load, find=None)
        job = _replace_pixels(replace(job, dataset=dataset), torch.empty(0), 0)
    with ExitStack() as stack:
        for module in _list_user_modules():
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            return bytes(cloudpickle.dumps(_move_to_device(job, state, CPU)))
        except Exception as error:
            raise BenchError(
                f"the attack or the target cannot be serialized for a worker ({describe_exception(error)})"
            ) from error


@lru_cache(maxsize=1)
def _deserialize_job(payload: bytes) -> tuple[Job, State]:
    job, state = cloudpickle.loads(payload)
    return _move_to_device(job, state, job.device)


def _move_to_device(job: Job, state: State, device: torch.device) -> tuple[Job, State]:
    """Move the target of `job` and the tensors of `state`. `job.device` does not change."""
    if state is not None:
        state = {name: tensor.to(device) for name, tensor in state.items()}
    return replace(job, target=job.target.to_device(device)), state


@cache
def _describe_environment() -> str:
    """Describe this process's software. Workers must match the client, whose versions the run record stores."""
    directories = [Path(str(files(package))) for package in ("bench", "bench.attacks", "bench.targets")]
    digest = hashing.hash_assets({file for directory in directories for file in directory.rglob("*.py")})
    return f"bench {digest[:8]}, torch {torch.__version__.partition('+')[0]} and Python 3.{sys.version_info.minor}"


def _run_on_worker(payload: bytes, shard_index: int, pixels: Tensor | None, client_environment: str) -> Shard:
    if client_environment != _describe_environment():
        raise BenchError(f"a worker has {_describe_environment()}, but this command has {client_environment}")
    with _shard_lock:
        try:
            job, state = _deserialize_job(payload)
            if pixels is not None:
                job = _replace_pixels(job, pixels, job.get_shard_slice(shard_index).start)
            return shards.run_shard(job, shard_index, state)
        except BenchError:
            raise
        except (Exception, SystemExit) as error:  # The original may not be picklable, or may stop the worker.
            raise BenchError(describe_exception(error)) from None
