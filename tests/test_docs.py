"""The manual's fenced examples run, its links resolve, and its reference is complete."""

import re
from dataclasses import fields
from pathlib import Path

import pytest
import torch

import bench
from bench.evaluation.conformance import build_linear_model
from bench.targets.datasets.mnist import MNIST

ROOT = Path(__file__).parents[1]
DOCS_DIRECTORY = ROOT / "docs"
MANUAL_PAGES = sorted(DOCS_DIRECTORY.glob("*.md"))
ALL_PAGES = [*sorted(ROOT.glob("*.md")), *MANUAL_PAGES]
PAGES_THAT_TRAIN = ("adaptive-gan.md", "training.md")


def list_examples(page):
    """Return the language and code of each fenced example in `page`."""
    return re.findall(r"^```(sh|python|toml)\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


def read_prose(page):
    """Return the text of `page` without its fenced blocks."""
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.M | re.S)


def list_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`."""
    headings = re.findall(r"^#+ (.+)$", read_prose(page), re.M)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def list_relative_links(page):
    links = re.findall(r'(?:\]\(|src=")([^)"\s]+)', read_prose(page))
    return [link for link in links if "://" not in link]


@pytest.mark.parametrize("page", [page for page in MANUAL_PAGES if list_examples(page)], ids=lambda page: page.name)
def test_examples_run(command, page, request):
    torch.save(build_linear_model(MNIST).state_dict(), "linear.pth")
    if page.name in PAGES_THAT_TRAIN:
        request.getfixturevalue("full_data")
    for language, code in list_examples(page):
        file_name_match = re.match(r"# (\w+\.(py|toml))\n", code)
        if language == "sh":
            for line in code.splitlines():
                outcome = command(line.removeprefix("bench "))
                assert outcome.status == 0, outcome.err
        elif file_name_match:
            Path(file_name_match[1]).write_text(code)
        elif language == "python":
            exec(code, {})


@pytest.mark.parametrize("name", ["commands.md", "plugins.md", "models.md", "adaptive-gan.md", "gpus-and-clusters.md"])
def test_page_has_examples(name):
    assert list_examples(DOCS_DIRECTORY / name)


@pytest.mark.parametrize("page", ALL_PAGES, ids=lambda page: page.name)
def test_relative_links_and_anchors_resolve(page):
    for link in list_relative_links(page):
        relative_path, _, anchor = link.partition("#")
        destination = page.parent / relative_path if relative_path else page
        assert destination.exists(), link
        if anchor:
            assert anchor in list_anchors(destination), link


def test_readme_links_to_every_page():
    linked_paths = {ROOT / link.partition("#")[0] for link in list_relative_links(ROOT / "README.md")}
    assert set(MANUAL_PAGES) <= linked_paths


def test_api_reference_names_every_public_member():
    names = {*bench.__all__, *bench.kit.__all__, *(field.name for field in fields(bench.Batch))}
    names |= {name for owner in (bench.Attack, bench.Batch) for name in vars(owner) if not name.startswith("_")}
    reference = read_prose(DOCS_DIRECTORY / "python-api.md")
    assert [name for name in sorted(names) if not re.search(rf"`(bench\.)?{name}[`(]", reference)] == []
