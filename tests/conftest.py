"""Every test gets its own data directory, Hub cache and working directory, and can reach only the loopback address."""

import csv
import gc
import io
import multiprocessing
import os
import random
import socket
import sys
import threading
from copy import deepcopy
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import huggingface_hub.constants
import numpy as np
import pytest
import torch
from huggingface_hub import try_to_load_from_cache
from hypothesis import settings

import bench
from bench import cli
from bench.attacks.adaptive_gan.semantic_loss import CONVNEXT_TINY
from bench.attacks.gan.features import RESNET18
from bench.evaluation import conformance, judging
from bench.models import normalization
from bench.targets.datasets import cifar10, mnist
from bench.targets.judges.dinov2 import DINOV2_SMALL
from bench.utils import downloads, hashing

SHARED_DIRECTORY = Path(__file__).parents[2] / "shared"
USER_DATA_DIRECTORY = Path(os.environ["BENCH_DATA"]).expanduser().resolve() if os.environ.get("BENCH_DATA") else None
USER_HUB_CACHE = Path(huggingface_hub.constants.HF_HUB_CACHE).resolve()

settings.register_profile("bench", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("bench")


def pytest_collection_finish():
    """Exclude the objects of the imported libraries from garbage collection, which would rescan them many times."""
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def cache_normalization_checks():
    """Run `check_normalization`, which takes thousands of passes, only until a model has passed it on a test split.

    Many tests wrap the same network. Models count as equal if their logits are, on 8 images under every rescaling.
    """
    check_normalization, accepted_keys = normalization.check_normalization, set()

    def check_unless_accepted(name, model, test, device):
        if len(test.labels) < 1000:
            return check_normalization(name, model, test, device)
        images, _ = test.first(8).to(device).take(slice(None))
        inputs = [images.clone(), *(rescaled for _, rescaled in normalization.iterate_rescalings(images))]
        key = hashing.hash_values(images, test.labels, [bench.kit.predict_in_chunks(model, batch) for batch in inputs])
        if key not in accepted_keys:
            check_normalization(name, model, test, device)
            accepted_keys.add(key)
        return None

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(normalization, "check_normalization", check_unless_accepted)
        yield


@pytest.fixture(autouse=True, scope="session")
def cache_linear_models():
    """Fit the linear model of `bench check` once for each built-in dataset. On CIFAR-10 that takes seconds."""
    build_linear_model, models = conformance.build_linear_model, {}

    def copy_linear_model(dataset):
        if dataset is not mnist.MNIST and dataset is not cifar10.CIFAR10:
            return build_linear_model(dataset)
        if dataset.name not in models:
            models[dataset.name] = build_linear_model(dataset)
        return deepcopy(models[dataset.name])

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(conformance, "build_linear_model", copy_linear_model)
        yield


@pytest.fixture(autouse=True)
def capture_info_records(caplog):
    """Let `caplog` see the INFO records of the Python API."""
    caplog.set_level("INFO", "bench")


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    """An empty BENCH_DATA."""
    resolve = socket.getaddrinfo

    def resolve_loopback_only(host, *args, **kwargs):
        assert host == "127.0.0.1", f"a test tried to reach {host}"
        return resolve(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback_only)
    monkeypatch.setenv("NO_PROXY", "*")
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BENCH_DATA", str(tmp_path / "data"))
    (tmp_path / "data").mkdir()
    # The constants are for this process, and the environment variables for its subprocesses.
    hub_settings = {
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "HF_HUB_OFFLINE": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in hub_settings.items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    random.seed(0)
    torch.manual_seed(0)
    return tmp_path / "data"


@pytest.fixture
def full_data(data):
    """BENCH_DATA with both complete data sets."""
    names = ["cifar-10-batches-bin", "train-images-idx3-ubyte.gz", "train-labels-idx1-ubyte.gz"]
    if not USER_DATA_DIRECTORY or not all((USER_DATA_DIRECTORY / name).exists() for name in names):
        pytest.skip(f"needs BENCH_DATA to hold {', '.join(names)}")
    for name in names:
        (data / name).symlink_to(USER_DATA_DIRECTORY / name)
    return data


@pytest.fixture
def hub_models(data):
    """BENCH_DATA with the pretrained models of the `dinov2` judge and of Adaptive GAN's CIFAR-10 fit."""
    for model in (CONVNEXT_TINY, DINOV2_SMALL, RESNET18):
        path = try_to_load_from_cache(model.repository, downloads.HUB_FILE_NAME, USER_HUB_CACHE, model.revision)
        if USER_DATA_DIRECTORY and (USER_DATA_DIRECTORY / model.file_name).exists():
            path = USER_DATA_DIRECTORY / model.file_name
        if not isinstance(path, str | Path):
            pytest.skip("needs the models that `python tests/fetch_models.py` downloads")
        (data / model.file_name).symlink_to(path)


@pytest.fixture
def no_judge(monkeypatch):
    """Disables the default judge, which takes more time than a cheap attack."""
    select_judge = judging.select_judge
    monkeypatch.setattr(judging, "select_judge", lambda name, *arguments: name and select_judge(name, *arguments))


@pytest.fixture
def no_normalization_check(monkeypatch):
    """Disables the check of a user's model for a missing normalization, which takes thousands of passes."""
    monkeypatch.setattr(normalization, "check_normalization", lambda *arguments: None)


@pytest.fixture
def server(monkeypatch):
    """A loopback server that replaces every mirror. Retries have no delay.

    Attributes:
        url: The address, with a trailing slash.
        bodies: The responses to GET, in order, after which it returns 404. Each is the bytes of a file, an HTTP
            status, or a pair of bytes and the only headers to send.
        requests: The number of GET requests.
        head_status: The status of every response to HEAD.
        head_headers: Their headers.
        received: The path and the Authorization header of every request.
    """

    class Handler(BaseHTTPRequestHandler):
        def send_headers(self, status, headers):
            http.received.append((self.path, self.headers["Authorization"]))
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()

        def do_HEAD(self):
            self.send_headers(http.head_status, http.head_headers)

        def do_GET(self):
            http.requests += 1
            response = http.bodies.pop(0) if http.bodies else 404
            if isinstance(response, int):
                self.send_headers(response, {"Content-Length": 0})
                return
            body, headers = response if isinstance(response, tuple) else (response, {"Content-Length": len(response)})
            self.send_headers(200, headers)
            self.wfile.write(body)

    http = HTTPServer(("127.0.0.1", 0), Handler)
    http.bodies, http.requests, http.url = [], 0, f"http://127.0.0.1:{http.server_port}/"
    http.head_status, http.head_headers, http.received = 200, {}, []
    for module in (mnist, cifar10):
        monkeypatch.setattr(module, "MIRRORS", (http.url,))
    monkeypatch.setattr(downloads, "RETRY_DELAYS_SECONDS", [0] * len(downloads.RETRY_DELAYS_SECONDS))
    threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
    yield http
    http.shutdown()
    http.server_close()


@pytest.fixture
def trades(data, shared):
    (data / "mnist_smallcnn_trades.pt").symlink_to(shared / "checkpoints/mnist_smallcnn_trades.pt")
    return "trades"


@pytest.fixture
def shared():
    if not SHARED_DIRECTORY.is_dir():
        pytest.skip("needs the third-party checkpoints and hard negatives in ../shared")
    return SHARED_DIRECTORY


@dataclass
class Outcome:
    """The exit status, standard output and standard error of a command."""

    status: int
    out: str
    err: str

    @property
    def rows(self):
        return list(csv.DictReader(io.StringIO(self.out)))


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs the command line in this process."""

    def run_command(line, *arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["bench", *line.split(), *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            cli.main()
        return Outcome(exit_info.value.code or 0, *capsys.readouterr())

    return run_command


FORKED_PROCESS_SCRIPT = """
import os, signal, sys

os.environ.clear()
os.environ.update(environment)
os.dup2(pipes[0].fileno(), 1)
os.dup2(pipes[1].fileno(), 2)
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.argv = argv
exec(code, {"__name__": "script"})
"""


class ForkedProcess:
    """A new process from a fork server that has imported torch, which saves seconds over `subprocess`.

    Args:
        code: The Python code to run, in the current environment and working directory.
        argv: Its `sys.argv`.
    """

    def __init__(self, code, argv=("script",)):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["bench.cli", "bench.evaluation.evaluator", "torch._dynamo"])
        self._readers, writers = zip(*(context.Pipe(duplex=False) for _ in range(2)), strict=True)
        variables = {"environment": dict(os.environ), "pipes": writers, "argv": list(argv), "code": code}
        self._process = context.Process(target=exec, args=(FORKED_PROCESS_SCRIPT, variables), daemon=True)
        self._process.start()
        for writer in writers:
            writer.close()

    def is_alive(self):
        return self._process.is_alive()

    def send_signal(self, signal_number):
        if self.is_alive():
            os.kill(self._process.pid, signal_number)

    def wait(self):
        """Return the `Outcome`, once the process has ended."""
        streams = []
        for reader in self._readers:
            with reader, open(reader.fileno(), closefd=False) as stream:
                streams.append(stream.read())
        self._process.join()
        return Outcome(self._process.exitcode, *streams)


@pytest.fixture
def start_command():
    """Starts the command line in a `ForkedProcess`, after the Python code `setup_code`."""

    def start_process(line, *arguments, setup_code=""):
        return ForkedProcess(f"{setup_code}\nfrom bench.cli import main; main()", ["bench", *line.split(), *arguments])

    return start_process


@pytest.fixture
def start_script():
    """Starts Python code in a `ForkedProcess`."""
    return ForkedProcess


@pytest.fixture
def stored():
    """Loads the stored arrays of a result row."""

    def load_arrays(row, out="results"):
        with np.load(Path(out) / "runs" / row.run_id / "examples.npz") as arrays:
            return dict(arrays)

    return load_arrays


@pytest.fixture
def run():
    """`bench.run` for one attack, by default on a few MNIST images and the standard target. Returns its row."""

    def run_attack(attack, dataset="mnist", target="standard", samples=40, **options):
        return bench.run(attack, dataset, target, samples=samples, **options).iloc[0]

    return run_attack
