"""Real Dask workers, on loopback."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from distributed import LocalCluster

import bench
from bench.evaluation import cluster
from bench.evaluation.conformance import build_linear_model
from bench.targets.datasets.mnist import MNIST

PLUGIN = """
import os, signal, torch, bench
from helper import SCALE

class CustomAttack(bench.Attack):
    def run(self, model, batch):
        kill_marker = os.environ.get("KILL_MARKER", "")
        if batch.positions[0] == 500 and os.path.exists(kill_marker):
            os.unlink(kill_marker)
            os.kill(os.getpid(), signal.SIGKILL)
        model(batch.images)
        return (batch.images + SCALE * batch.eps * torch.rand_like(batch.images)).clamp(0, 1)
"""
MODEL = """
import bench
from torch import nn

class Net(nn.Sequential):
    pass

def load():
    return bench.load_into(Net(nn.Flatten(), nn.Linear(784, 10)), "linear.pth")
"""


@pytest.fixture
def user_files():
    Path("helper.py").write_text("SCALE = 0.9")
    Path("custom.py").write_text(PLUGIN)
    Path("model.py").write_text(MODEL)
    torch.save(build_linear_model(MNIST).state_dict(), "linear.pth")


def assert_same_results(actual, expected, stored):
    columns = ["run_id", "success_rate", "judged_success_rate", "forward_passes", "backward_passes"]
    assert actual[columns].equals(expected[columns])
    for row in expected.itertuples():
        np.testing.assert_equal(stored(row, "distributed"), stored(row))


def test_two_workers_match_one_process_when_a_worker_is_killed(user_files, stored, monkeypatch):
    run_arguments = ["pgd:steps=3", "adaptive-gan", "custom.py:CustomAttack"], "mnist"
    expected = bench.run(*run_arguments, samples=600, device="cpu")
    earlier_children = set(psutil.Process().children())
    kill_marker = Path("kill_marker").resolve()
    kill_marker.touch()
    monkeypatch.setenv("KILL_MARKER", str(kill_marker))
    assert_same_results(
        bench.run(*run_arguments, samples=600, device="cpu", workers=2, out="distributed"), expected, stored
    )
    assert not kill_marker.exists()
    assert set(psutil.Process().children()) <= earlier_children


def test_remote_worker_needs_no_user_files(user_files, stored, tmp_path_factory):
    program = torch.export.export(build_linear_model(MNIST), (torch.rand(2, 1, 28, 28),))
    torch.export.save(program, "model.pt2")
    worker_directory = tmp_path_factory.mktemp("worker_directory")
    loopback_options = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "scheduler_kwargs": {"dashboard": False},
    }
    with LocalCluster(n_workers=0, **loopback_options) as scheduler:
        arguments = [sys.executable, "-m", "distributed.cli.dask_worker", scheduler.scheduler_address, "--no-nanny"]
        arguments += ["--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"]
        with subprocess.Popen(
            arguments, cwd=worker_directory, env=os.environ | {"BENCH_DATA": str(worker_directory)}
        ) as worker:
            try:
                for target in ("model.py:load", "model.pt2"):
                    run_arguments = ["custom.py:CustomAttack", "fgsm"], "mnist", target
                    options = {"samples": 260, "device": "cpu"}
                    actual = bench.run(
                        *run_arguments, **options, scheduler=scheduler.scheduler_address, out="distributed"
                    )
                    assert_same_results(actual, bench.run(*run_arguments, **options), stored)
            finally:
                worker.kill()


def test_local_cluster_listens_on_loopback_only():
    with cluster.start_local_cluster(1, torch.device("cpu")) as local_cluster:
        local_cluster.client.wait_for_workers(1, timeout=60)
        processes = [psutil.Process(), psutil.Process(local_cluster.processes[0].pid)]
        sockets = [
            connection
            for process in processes
            for connection in process.net_connections()
            if connection.status == "LISTEN"
        ]
    assert len(sockets) >= 2
    assert {connection.laddr.ip for connection in sockets} == {"127.0.0.1"}


def test_unreachable_scheduler_error_names_address(command, monkeypatch):
    monkeypatch.setattr(cluster, "CONNECT_TIMEOUT_SECONDS", 0.2)
    with LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0") as closed_cluster:
        address = closed_cluster.scheduler_address
    outcome = command(f"run --attack fgsm --dataset mnist --samples 5 --scheduler {address}")
    assert outcome.status == 2
    assert f"there is no Dask scheduler at {address}" in outcome.err
