"""Downloads retry transient failures, keep only verified files, and report the cause of a failure."""

import hashlib
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import huggingface_hub.constants
import pytest
import safetensors.torch
import torch

from bench import BenchError
from bench.utils import downloads

CONTENT = safetensors.torch.save({"weight": torch.arange(3)})
DIGEST = hashlib.sha256(CONTENT).hexdigest()
MODEL = downloads.HubModel("owner/name", "a" * 40, DIGEST)
MODEL_PATH = f"owner/name/resolve/{MODEL.revision}/model.safetensors"
TRUNCATED = (CONTENT[:10], {"Content-Length": len(CONTENT)})
WRONG_CONTENT = CONTENT[:-1] + b"!"


def download(server, mirror_count=1):
    return downloads.download_file("file", f"sha256:{DIGEST}", [server.url + "file"] * mirror_count).read_bytes()


def test_checksum_of_each_type():
    Path("file").write_bytes(b"content")
    blob = subprocess.run(["git", "hash-object", "file"], capture_output=True, text=True, check=True).stdout.strip()
    assert downloads.matches_checksum(b"content", f"git:{blob}")
    archive = Path(shutil.make_archive("archive", "zip", "data")).read_bytes()
    assert downloads.matches_checksum(archive, downloads.ANY_ZIP)
    assert not downloads.matches_checksum(archive[:-30], downloads.ANY_ZIP)
    assert not downloads.matches_checksum(b"<html>", downloads.ANY_ZIP)


@pytest.mark.parametrize("failure", [503, 429, TRUNCATED, (CONTENT[:10], {})])
def test_transient_failure_is_retried(server, caplog, failure):
    server.bodies = [failure, CONTENT]
    assert (download(server), server.requests) == (CONTENT, 2)
    assert "Retrying" in caplog.text


@pytest.mark.parametrize(
    ("response", "reason", "request_count"),
    [
        (503, "HTTP 503 Service Unavailable", 3),
        (403, "HTTP 403 Forbidden", 1),
        (404, "HTTP 404 Not Found", 1),
        (TRUNCATED, "the connection closed before the end of the file", 3),
        ((b"ff\r\npartial", {"Transfer-Encoding": "chunked"}), "the connection closed before the end of the file", 3),
        ((CONTENT[:10], {}), "the connection closed after 10 bytes", 3),
    ],
)
def test_failure_reports_its_cause(server, data, response, reason, request_count):
    server.bodies = [response] * 3
    with pytest.raises(BenchError, match=reason) as error:
        download(server)
    assert "checksum" not in str(error.value).partition(". Get")[0]
    assert (server.requests, list(data.iterdir())) == (request_count, [])


@pytest.mark.parametrize("body", [b"<html>Sign in</html>", CONTENT[:10]])
def test_wrong_file_is_discarded_and_the_next_mirror_is_tried(server, data, body):
    server.bodies = [body, body, CONTENT]
    with pytest.raises(BenchError, match="wrong checksum"):
        download(server)
    assert not list(data.iterdir())
    assert download(server, mirror_count=2) == CONTENT


def test_unresponsive_server_times_out(server, monkeypatch):
    monkeypatch.setattr(downloads, "TIMEOUT_SECONDS", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as listener, pytest.raises(BenchError, match="timed out"):
        downloads.download_file("file", downloads.ANY_ZIP, [f"http://127.0.0.1:{listener.getsockname()[1]}/"])


@pytest.fixture
def hub(server, monkeypatch):
    """The loopback server as the Hub, with the metadata of `MODEL`."""
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    server.head_headers = {"X-Repo-Commit": MODEL.revision, "ETag": DIGEST, "Content-Length": len(CONTENT)}
    return server


def load_weight():
    return MODEL.load_tensors()["weight"].tolist()


def test_hub_model_is_verified_and_downloaded_once(hub, data):
    hub.bodies = [WRONG_CONTENT, WRONG_CONTENT, CONTENT]
    with pytest.raises(BenchError, match=f"wrong checksum.*Get {hub.url}{MODEL_PATH} and put it at"):
        load_weight()
    assert load_weight() == load_weight() == [0, 1, 2]
    assert (hub.requests, list(data.iterdir())) == (3, [])


def test_hub_model_in_the_data_directory_needs_no_download(hub, data):
    (data / "name.safetensors").write_bytes(CONTENT)
    assert (load_weight(), hub.received) == ([0, 1, 2], [])


def test_corrupt_hub_model_in_the_data_directory_is_ignored(hub, data):
    (data / "name.safetensors").write_bytes(WRONG_CONTENT)
    hub.bodies = [CONTENT]
    assert (load_weight(), hub.requests) == ([0, 1, 2], 1)


@pytest.mark.parametrize("failure", [503, TRUNCATED])
def test_transient_hub_failure_is_retried(hub, failure):
    hub.bodies = [failure, CONTENT]
    assert (load_weight(), hub.requests) == ([0, 1, 2], 2)


def test_unreachable_hub_fails_without_the_retries_of_its_library(hub, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_, **__: pytest.fail("a download was started"))
    with socket.socket() as bound_socket:  # It does not listen, so it refuses every connection.
        bound_socket.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{bound_socket.getsockname()[1]}")
        with pytest.raises(BenchError, match="ConnectionRefusedError"):
            load_weight()


@pytest.mark.parametrize("status", [401, 403, 404])
@pytest.mark.parametrize("method", ["HEAD", "GET"])
def test_hub_failure_reports_its_status(hub, method, status):
    hub.bodies = [status]
    if method == "HEAD":
        hub.head_status = status
    with pytest.raises(BenchError, match=f"HTTP {status} "):
        load_weight()


def test_hub_environment_variables_apply(hub, tmp_path):
    """`huggingface_hub` reads most of them at import, so each case needs a new process."""

    def load_in_subprocess(**variables):
        environment = {name: value for name, value in os.environ.items() if name != "HF_HUB_CACHE"}
        environment |= {"HF_HOME": str(tmp_path / "home"), "HF_TOKEN": "hf_test"} | variables
        code = f"from bench.utils.downloads import HubModel; {MODEL!r}.load_tensors()"
        return subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)

    hub.bodies = [CONTENT]
    error_line = load_in_subprocess(HF_HUB_OFFLINE="1").stderr.splitlines()[-1]
    assert ("HF_HUB_OFFLINE" in error_line, "and put it at" in error_line, hub.received) == (True, True, [])
    assert load_in_subprocess(HF_HUB_OFFLINE="0").returncode == 0
    assert set(hub.received) == {(f"/{MODEL_PATH}", "Bearer hf_test")}
    assert [path.read_bytes() for path in (tmp_path / "home").rglob("model.safetensors")] == [CONTENT]
    assert (load_in_subprocess(HF_HUB_OFFLINE="1").returncode, hub.requests) == (0, 1)
