"""Finds data files and pretrained models by checksum, and downloads the missing ones."""

import hashlib
import io
import logging
import os
import tempfile
import time
import zipfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from http.client import responses
from pathlib import Path
from typing import TYPE_CHECKING, Any

import safetensors.torch
import torch
from torch import Tensor

from bench.utils.errors import BenchError, describe_exception
from bench.utils.files import ensure_writable_directory, get_data_directory, write_atomically
from bench.utils.progress import bypass_stderr_redirection, is_interactive

if TYPE_CHECKING:
    from requests import Response

logger = logging.getLogger(__name__)

TIMEOUT_SECONDS = 20
CONNECTION_TIMEOUT_SECONDS = 5
RETRY_DELAYS_SECONDS: Sequence[float] = (1, 3)
"""The delay before each retry of one URL."""
ANY_ZIP = "zip:any"
"""The checksum of a file that has no published one. It matches any complete zip file."""
HUB_FILE_NAME = "model.safetensors"


class _DownloadError(Exception):
    """One download attempt failed. `is_transient` says whether a retry can succeed."""

    def __init__(self, reason: str, *, is_transient: bool) -> None:
        super().__init__(reason)
        self.is_transient = is_transient


def matches_checksum(content: bytes, checksum: str) -> bool:
    """Return whether `content` has `checksum`.

    Args:
        content: The bytes of a file.
        checksum: `ANY_ZIP`, or `ALGORITHM:DIGEST`. The algorithm is one of `hashlib`, or `git` for a blob id.
    """
    if checksum == ANY_ZIP:
        return zipfile.is_zipfile(io.BytesIO(content))
    algorithm, digest = checksum.split(":")
    if algorithm == "git":
        algorithm, content = "sha1", b"blob %d\0" % len(content) + content
    return hashlib.new(algorithm, content, usedforsecurity=False).hexdigest() == digest


def read_verified_file(path: Path, checksum: str) -> bytes | None:
    """Return the content of `path`, or None if it is missing or does not match `checksum`."""
    if not path.is_file():
        return None
    content = path.read_bytes()
    return content if matches_checksum(content, checksum) else None


def fetch_file(name: str, checksum: str, urls: Sequence[str]) -> bytes:
    """Return the content of the file `name` in the data directory, after `download_file` if it is missing or wrong."""
    content = read_verified_file(get_data_directory() / name, checksum)
    if content is None:
        content = download_file(name, checksum, urls).read_bytes()
    return content


def download_file(name: str, checksum: str, urls: Sequence[str]) -> Path:
    """Download a file into the data directory, where it appears only if it is complete and correct.

    Args:
        name: The file name in the data directory.
        checksum: The expected checksum, as `matches_checksum` takes it.
        urls: The mirrors, in order of preference. Each is retried after a transient failure.

    Returns:
        The path of the file.

    Raises:
        UsageError: If the data directory is not writable.
        BenchError: If every URL fails.
    """
    path = ensure_writable_directory(get_data_directory()) / name
    reasons = []
    for url in urls:
        logger.info("Downloading %s from %s", name, url)
        try:
            content = _retry_download(partial(_download_url, url, checksum), name)
        except _DownloadError as error:
            reasons.append(str(error))
            continue
        with write_atomically(path) as file:
            file.write(content)
        return path
    raise _build_failure("; ".join(dict.fromkeys(reasons)), urls[0], path)


def _build_failure(reason: str, url: str, path: Path) -> BenchError:
    return BenchError(f"could not download {path.name} ({reason}). Get {url} and put it at {path}")


def _retry_download[Result](download: Callable[[], Result], name: str) -> Result:
    for delay in RETRY_DELAYS_SECONDS:
        try:
            return download()
        except _DownloadError as error:
            if not error.is_transient:
                raise
            logger.warning("The download of %s failed (%s). Retrying in %s s.", name, error, delay)
        time.sleep(delay)
    return download()


def _build_status_error(status: int) -> _DownloadError:
    is_transient = status >= 500 or status in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
    return _DownloadError(f"HTTP {status} {responses.get(status, '')}".strip(), is_transient=is_transient)


def _describe_root_cause(error: BaseException) -> str:
    """Describe the first exception in the chain of `error`, which the HTTP libraries wrap several times."""
    while (cause := error.__cause__ or error.__context__) is not None:
        error = cause
    return describe_exception(error)


def _download_url(url: str, checksum: str) -> bytes:
    """Make one attempt to download and verify `url`."""
    import pooch
    import requests

    received: list[Response] = []
    downloader = pooch.HTTPDownloader(
        progressbar=is_interactive(),
        timeout=TIMEOUT_SECONDS,
        hooks={"response": lambda response, **options: received.append(response)},
    )
    try:
        with ExitStack() as stack:
            # A killed process leaves its partial file here, and not in the data directory.
            directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="bench-download-"))
            stack.enter_context(bypass_stderr_redirection())
            # pooch knows neither blob ids nor ANY_ZIP, so it gets no hash, and would log advice to pass one.
            stack.callback(pooch.get_logger().setLevel, pooch.get_logger().level)
            pooch.get_logger().setLevel(logging.WARNING)
            content = Path(pooch.retrieve(url, None, "download", directory, downloader=downloader)).read_bytes()
    except requests.HTTPError as error:
        raise _build_status_error(received[-1].status_code) from error
    except requests.exceptions.ChunkedEncodingError as error:
        raise _DownloadError("the connection closed before the end of the file", is_transient=True) from error
    except OSError as error:
        is_transient = isinstance(error, requests.ConnectionError | requests.Timeout)
        raise _DownloadError(_describe_root_cause(error), is_transient=is_transient) from error

    if matches_checksum(content, checksum):
        return content
    if {"Content-Length", "Transfer-Encoding"}.isdisjoint(map(str.title, received[-1].headers)):
        # Without either header, a closed connection is the only end marker, so truncation cannot be ruled out.
        reason = f"the connection closed after {len(content):,} bytes; the file is incomplete or a different one"
        raise _DownloadError(reason, is_transient=True)
    raise _DownloadError(f"the server sent a file with the wrong checksum, expected {checksum}", is_transient=False)


@dataclass(frozen=True)
class HubModel:
    """The safetensors file of a model on the Hugging Face Hub.

    `huggingface_hub` downloads and caches it, so `HF_HOME`, `HF_HUB_OFFLINE`, `HF_TOKEN` and `HF_ENDPOINT` apply.

    Attributes:
        repository: The repository, as `OWNER/NAME`.
        revision: The commit hash.
        sha256: The SHA-256 digest of the file.
    """

    repository: str
    revision: str
    sha256: str

    @property
    def file_name(self) -> str:
        """The name of a copy in the data directory, which takes precedence over the Hub and its cache."""
        return get_hub_copy_path(self.repository.partition("/")[2]).name

    def load_tensors(self) -> dict[str, Tensor]:
        """Return the model's tensors, from the data directory, the Hub's cache or a download, in that order.

        Raises:
            BenchError: If the download fails or does not match `sha256`.
        """
        path = get_data_directory() / self.file_name
        content = read_verified_file(path, f"sha256:{self.sha256}")
        if content is None:
            try:
                content = self._fetch_from_hub()
            except _DownloadError as error:
                raise _build_failure(str(error), self._get_url(), path) from error
        return safetensors.torch.load(content)

    def build_timm_model(
        self, architecture: str, convert: Callable[[dict[str, Tensor]], dict[str, Tensor]] = dict, **options: Any
    ) -> Any:
        """Return `timm.create_model(architecture, **options)` in eval mode, with those tensors that it has a use for.

        Args:
            architecture: The name of the architecture in timm.
            convert: Maps the result of `load_tensors` to timm's format.
            **options: The other arguments of `timm.create_model`.
        """
        tensors = convert(self.load_tensors())
        import timm  # The import takes seconds, and most runs build no such network.

        with torch.device("meta"):  # Skip the initialization, which would advance the random generator.
            network = timm.create_model(architecture, **options)
        network.load_state_dict({name: tensors[name] for name in network.state_dict()}, assign=True)
        return network.eval()

    def _fetch_from_hub(self) -> bytes:
        checksum = f"sha256:{self.sha256}"
        for force_download in (False, True):  # The second pass replaces a corrupt file in the cache.
            path = _retry_download(partial(self._download_to_cache, force_download), self.file_name)
            content = read_verified_file(path, checksum)
            if content is not None:
                return content
        raise _DownloadError(f"the server sent a file with the wrong checksum, expected {checksum}", is_transient=False)

    def _get_url(self) -> str:
        from huggingface_hub import hf_hub_url

        return hf_hub_url(self.repository, HUB_FILE_NAME, revision=self.revision, endpoint=_get_hub_endpoint())

    def _check_connection(self) -> None:
        """Raise `_DownloadError` if the Hub is unreachable. `hf_hub_download` would first retry for 23 seconds."""
        from huggingface_hub import get_hf_file_metadata
        from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

        try:
            with suppress(OSError):  # An HTTP status or offline mode, which the download itself reports.
                get_hf_file_metadata(self._get_url(), timeout=CONNECTION_TIMEOUT_SECONDS, endpoint=_get_hub_endpoint())
        except httpx.TransportError as error:
            raise _DownloadError(_describe_root_cause(error), is_transient=True) from error

    def _download_to_cache(self, force_download: bool) -> Path:
        """Call `hf_hub_download`, which retries the metadata request and resumes, but gives up at a 5xx on the file."""
        from huggingface_hub import hf_hub_download, try_to_load_from_cache
        from huggingface_hub.errors import HfHubHTTPError

        if try_to_load_from_cache(self.repository, HUB_FILE_NAME, revision=self.revision) is None:
            self._check_connection()
        try:
            with bypass_stderr_redirection():
                path = hf_hub_download(
                    self.repository,
                    HUB_FILE_NAME,
                    revision=self.revision,
                    endpoint=_get_hub_endpoint(),
                    force_download=force_download,
                )
        except HfHubHTTPError as error:
            raise _build_status_error(error.response.status_code) from error
        except Exception as error:  # The library raises OSError, ValueError and the exceptions of its HTTP client.
            if isinstance(error.__cause__, HfHubHTTPError):
                reason = str(_build_status_error(error.__cause__.response.status_code))
            else:
                reason = _describe_root_cause(error)
            raise _DownloadError(reason, is_transient=False) from error
        return Path(path)


def get_hub_copy_path(model_name: str) -> Path:
    """Return the path at which a user may put the weights of the Hub model `model_name`, to work offline."""
    return get_data_directory() / f"{model_name}.safetensors"


def _get_hub_endpoint() -> str | None:
    """Return the current `HF_ENDPOINT`. `huggingface_hub` itself reads it only when it is imported."""
    return os.environ.get("HF_ENDPOINT", "").rstrip("/") or None
