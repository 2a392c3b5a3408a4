"""The published leaderboards match the bundled weights, and the manual gives the command for each."""

import re
from pathlib import Path

import pandas as pd
import pytest

import bench

ROOT = Path(__file__).parents[1]
PUBLISHED_DIRECTORY = ROOT / "results" / "published"
SAMPLE_COUNTS = {"paper-cifar10": 10_000, "min-norm-mnist": 100, "min-norm-cifar10": 20}


def test_each_table_has_a_command_and_three_files():
    manual = (ROOT / "docs" / "results.md").read_text(encoding="utf-8")
    names = re.findall(r"^\| \[([\w-]+)\]\(\.\./results/published/\1\.md\) \| `--", manual, re.M)
    assert names
    file_names = {path.name for path in PUBLISHED_DIRECTORY.iterdir() if not path.name.startswith(("figure-", "."))}
    assert file_names == {f"{name}.{extension}" for name in names for extension in ("csv", "md", "png")}


@pytest.mark.parametrize("dataset", ["mnist", "cifar10"])
def test_tables_match_the_bundled_targets_and_judges(dataset, hub_models):
    published_rows = pd.concat(pd.read_csv(path) for path in PUBLISHED_DIRECTORY.glob(f"*-{dataset}.csv"))
    judges = published_rows.judge.unique()
    current_rows = pd.concat(bench.run("adaptive-gan", dataset=dataset, samples=10, judge=judge) for judge in judges)
    assert set(published_rows.target_hash) == set(current_rows.target_hash)
    assert set(published_rows.judge_hash) == set(current_rows.judge_hash)
    for path in PUBLISHED_DIRECTORY.glob(f"*-{dataset}.csv"):
        assert set(pd.read_csv(path).samples) == {SAMPLE_COUNTS.get(path.stem, 1000)}
    assert published_rows.violations.max() == 0
