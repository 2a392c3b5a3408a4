"""Real processes that are killed at random times, run out of disk space, or use the same directories."""

import os
import random
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

PLUGIN = """
import os, time, torch, bench
from bench.core import recipe

recipe.CHECKPOINT_INTERVAL_SECONDS = 0

def log_step():
    with open("steps.log", "a") as log:
        log.write(".")
    time.sleep(0.02)

class Slow(bench.Attack):
    def fit(self, model, context):
        pattern = torch.nn.Embedding(1, 784).requires_grad_(False)
        for _, images, _ in context.stage("test-split", context.dataset.load("test")).batches(20, 10, pattern=pattern):
            if not context.replay:
                log_step()
            pattern.weight += model(images).mean() * torch.randn(784)
        return {"pattern": pattern.weight.view(context.shape).tanh()}

    def run(self, model, batch):
        log_step()
        model(batch.images)
        return (batch.images + batch.state["pattern"] * batch.eps * torch.rand_like(batch.images)).clamp(0, 1)
"""
COMMAND_LINE = "run --attack slow.py:Slow --dataset mnist --samples 2500 --device cpu --format csv"
SHARD_COUNT = 10
STEP_COUNT = 20 + SHARD_COUNT
REPLAYED_SHARD_COUNT = 2
"""A resumed run of a user's attack replays its first and its last stored shard."""


@pytest.fixture
def expected_row(command, monkeypatch, data):
    """The row of an uninterrupted run, whose arrays and fit are in separate directories."""
    monkeypatch.setattr("bench.core.recipe.CHECKPOINT_INTERVAL_SECONDS", 0)
    Path("slow.py").write_text(PLUGIN)
    monkeypatch.setenv("BENCH_DATA", "other")
    (row,) = command(f"{COMMAND_LINE} --out expected").rows
    monkeypatch.setenv("BENCH_DATA", str(data))
    Path("steps.log").write_text("")
    return row


def count_steps():
    return Path("steps.log").stat().st_size


def assert_resumed_run_matches(expected_row, command):
    (row,) = command(COMMAND_LINE).rows
    compared_columns = [name for name in row if "seconds" not in name]
    assert [row[name] for name in compared_columns] == [expected_row[name] for name in compared_columns]
    arrays = (dict(np.load(f"{directory}/runs/{row['run_id']}/examples.npz")) for directory in ("results", "expected"))
    np.testing.assert_equal(*arrays)
    assert not [*Path("results").rglob("*.partial"), *Path("results").rglob("shards")]


def test_each_kill_loses_at_most_one_step_or_shard(expected_row, command, start_command):
    generator = random.Random(0)
    kill_steps = [*sorted(generator.sample(range(1, 20), 2)), generator.randrange(22, 26), STEP_COUNT]
    for kill_step, signal_number in zip(
        kill_steps, [signal.SIGINT, signal.SIGKILL, signal.SIGKILL, signal.SIGKILL], strict=True
    ):
        kill_step = max(kill_step, count_steps() + 1)
        process = start_command(COMMAND_LINE)
        while count_steps() < kill_step and process.is_alive():
            time.sleep(0.002)
        time.sleep(generator.uniform(0, 0.03))
        process.send_signal(signal_number)
        assert "Traceback" not in process.wait().err
        assert "Skipped" not in command("leaderboard").err
    assert_resumed_run_matches(expected_row, command)
    assert count_steps() <= STEP_COUNT + len(kill_steps) + 2 * REPLAYED_SHARD_COUNT


@pytest.mark.skipif(os.name != "posix", reason="needs a limit on file sizes")
def test_full_disk_fails_without_traceback_and_run_resumes(expected_row, command, start_command):
    for size_limit in (2_000, 100_000, 2_000_000):  # Too small for a checkpoint, a shard, and all shards.
        setup_code = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({size_limit}, {size_limit}))"
        outcome = start_command(COMMAND_LINE, setup_code=setup_code).wait()
        assert (outcome.status, "Traceback" in outcome.err) == (1, False)
        assert "File too large" in outcome.err
        assert "no finished runs" in command("leaderboard").err
    assert_resumed_run_matches(expected_row, command)
    assert count_steps() <= STEP_COUNT + 2 + REPLAYED_SHARD_COUNT


def test_concurrent_commands_share_one_fit_and_one_record(expected_row, command, start_command):
    processes = [start_command(COMMAND_LINE) for _ in range(2)]
    first, second = (process.wait() for process in processes)
    assert first.out == second.out
    assert (first.status, second.status, count_steps()) == (0, 0, STEP_COUNT + SHARD_COUNT)
    assert_resumed_run_matches(expected_row, command)


def test_killed_download_leaves_no_file(data):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(60)
        url = f"http://127.0.0.1:{server.getsockname()[1]}/file"
        code = f"from bench.utils import downloads; downloads.download_file('file', downloads.ANY_ZIP, ['{url}'])"
        with subprocess.Popen([sys.executable, "-c", code]) as process, server.accept()[0] as connection:
            # Larger than the socket buffer, so that `sendall` returns only after the download has started.
            connection.sendall(b"HTTP/1.0 200 OK\r\nContent-Length: 99000000\r\n\r\n" + bytes(30_000_000))
            process.kill()
    assert not list(data.iterdir())


def test_oversized_model_file_is_rejected_without_reading(command):
    with Path("huge.pt2").open("wb") as file:
        file.truncate(9_000_000_000)
    outcome = command("run --attack fgsm --dataset mnist --target huge.pt2")
    assert (outcome.status, "the limit is 8,000,000,000 bytes" in outcome.err) == (2, True)
