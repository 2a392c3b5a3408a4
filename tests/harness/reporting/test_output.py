"""Every format holds the same rows, and escapes a user's text."""

import json
import re
import shutil
import subprocess
from dataclasses import dataclass
from html.parser import HTMLParser
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from matplotlib.image import imread

import bench
from bench.analysis.rows import COLUMNS
from bench.reporting import formats, html_report
from bench.reporting.tables import Table

MARKUP = r"<script>alert(1)</script>|$x^2$&amp;%#_{\input}~*b*`c`[d](e)"


@dataclass(frozen=True)
class AttackWithNote(bench.Attack):
    note: str = ""

    def run(self, model, batch):
        return batch.images


class ParsedPage(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts, self.urls = [], [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.urls += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture
def rows():
    return bench.run([AttackWithNote(MARKUP), "fgsm"], "mnist", "standard", samples=10, eps=[0.1, 0.2], targeted=True)


def test_csv_and_json_have_same_documented_columns(command, rows):
    command("leaderboard --output leaderboard.csv")
    csv_rows, json_rows = pd.read_csv("leaderboard.csv"), json.loads(command("leaderboard --format json").out)
    assert list(csv_rows.columns) == list(json_rows[0]) == COLUMNS
    assert list(csv_rows.success_rate) == [row["success_rate"] for row in json_rows]
    assert set(csv_rows.label) == {row["label"] for row in json_rows} == set(rows.label)
    manual = (Path(__file__).parents[3] / "docs/measures.md").read_text(encoding="utf-8")
    assert [column for column in COLUMNS if f"`{column}`" not in manual] == []


def test_html_report_is_self_contained_and_escapes_labels(command, rows):
    assert command("leaderboard --output report.html --charts charts.png").err == ""
    page = ParsedPage(Path("report.html").read_text(encoding="utf-8"))
    assert f"AttackWithNote:note={MARKUP}" in page.texts
    assert (page.tags.count("script"), page.tags.count("img")) == (1, 4)
    assert all(url.startswith(("data:", "#")) for url in page.urls)
    assert imread("charts.png").std() > 0.05


def test_html_escapes_title_headers_cells_and_footnotes():
    text = f'"{{{{ 1 + 1 }}}}{MARKUP}'
    page = ParsedPage(html_report.format_html([], [Table(text, [text], [[[text]]], [text])], Path("results")))
    assert page.texts.count(text) == 4
    assert page.tags.count("script") == 1


@given(st.text(r"ab1 .:!\`*_[]()<>|&~$#-", min_size=1).map(str.strip).filter(bool))
def test_markdown_renders_any_name_verbatim(name):
    text = formats.format_markdown([Table("title", ["attack", "success"], [[[name, "1.00"]]])])
    page = ParsedPage(MarkdownIt().enable(["table", "strikethrough"]).render(text))
    assert [text for text in page.texts if text.strip()] == ["title", "attack", "success", name, "1.00"]


def test_latex_escapes_every_special_character(command, rows):
    text = command("leaderboard --format latex").out
    assert r"\textbar{}\$x\textasciicircum{}2\$\&amp;\%\#\_\{\textbackslash{}input\}" in text
    assert r"\input" not in text


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_compiles_and_fits_the_page(command, rows):
    bench.run("noise", "mnist", "standard", samples=10, eps=[step / 100 for step in range(30)])
    command("leaderboard --output leaderboard.tex")
    preamble = r"\documentclass{article}\usepackage{booktabs}"
    Path("paper.tex").write_text(preamble + r"\begin{document}\input{leaderboard}\end{document}")
    log = subprocess.run(["pdflatex", "-halt-on-error", "paper"], capture_output=True, text=True, input="").stdout
    assert "Output written" in log, log
    assert not re.search("Float too large|in alignment", log), log


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_output_keeps_file_permissions(command, mode):
    path = Path("board.csv")
    path.touch()
    path.chmod(mode)
    command("run --attack noise --dataset mnist --samples 5 --output", path)
    assert (path.stat().st_mode & 0o777, len(pd.read_csv(path))) == (mode, 1)


@pytest.mark.parametrize(
    "options", ["--output a.xlsx", "--output a.yaml", "--format csv --output a.XLSX", "--csv a.xlsx"]
)
def test_unsupported_suffix_is_rejected_before_the_run(command, options):
    outcome = command(f"run --attack noise --dataset mnist {options}")
    assert (outcome.status, "got 'a." in outcome.err) == (2, True)
    assert [path.name for path in Path().iterdir()] == ["data"]


def test_missing_chart_does_not_hide_a_failed_attack(command):
    Path("broken.py").write_text(
        "import bench\nclass Broken(bench.Attack):\n    def run(self, model, batch):\n        raise ValueError('bug')\n"
    )
    outcome = command("run --attack noise --attack broken.py:Broken --dataset mnist --samples 5 --charts charts.png")
    assert (outcome.status, "noise" in outcome.out) == (1, True)
    assert "Broken failed" in outcome.err
    assert "no chart to plot" in outcome.err
