from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def install_third_party_package(monkeypatch):
    Path("site/external-1.dist-info").mkdir(parents=True)
    Path("site/external-1.dist-info/METADATA").write_text("Name: external\nVersion: 1\n")
    Path("site/external-1.dist-info/entry_points.txt").write_text(
        "[bench.attacks]\nnoop = external_noop:NoOp\nnoise = external_noop:NoOp\nmissing = external_missing:Missing\n"
    )
    Path("site/external_noop.py").write_text(
        'import bench\nclass NoOp(bench.Attack):\n    """Does nothing."""\n    def run(self, m, b): return b.images\n'
    )
    monkeypatch.syspath_prepend(Path("site").resolve())


def test_installed_plugin_is_listed_and_runs(command, run):
    assert "Does nothing." in command("list attacks").out
    assert run("noop").attack == "noop"


def test_installed_plugin_overrides_built_in_of_same_name(run, stored):
    assert stored(run("noise"))["distance"].max() == 0


def test_broken_plugin_is_reported_by_name(command):
    assert "broken: there is no module external_missing" in command("list attacks").out
    outcome = command("run --attack missing --dataset mnist")
    assert outcome.status == 1
    assert "the plugin 'missing' (external_missing:Missing) is broken" in outcome.err
