"""Formats rows as CSV and JSON, and tables as plain text, Markdown and LaTeX. Each format escapes a user's text."""

import csv
import io
import json
import re
import textwrap
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest

from rich.cells import cell_len, chop_cells

from bench.reporting.tables import Table

FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
SHORT_ID_LENGTH = 7
MIN_NAME_WIDTH = 13
MAX_HEADER_WIDTH = 30
OPTIONAL_COLUMNS = ("access", "secs", "passes")
"""The columns that a text table omits, in this order, until it fits the terminal."""
MAX_ROWS_PER_FLOAT = 28
LATEX_WIDTH = 100
"""The characters of a table that fit in a line of an article at script size, with two for each column's padding."""
LATEX_NAME_WIDTH = 20
LATEX_HEADER_WIDTH = 13
GREEK_LETTERS = "αβγδεζηθικμνξπρστυφχψωΓΔΘΞΠΣΦΨΩ"
LATEX_SYMBOLS = {
    letter: name if letter.islower() else name.title()
    for letter in GREEK_LETTERS
    for name in [unicodedata.name(letter).split()[-1].lower()]
} | {"λ": "lambda", "Λ": "Lambda", "ℓ": "ell", "∞": "infty", "≤": "leq", "≥": "geq"}  # noqa: RUF001
"""The math commands of the characters that are common in the names of models, but that pdfLaTeX rejects."""
LATEX_ESCAPES = {character: f"\\{character}" for character in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    '"': r'\texttt{"}',
    "[": "{[}",
    "*": "{*}",
}
LATEX_ESCAPES |= {character: rf"$\{name}$" for character, name in LATEX_SYMBOLS.items()}


def format_csv(records: Sequence[Mapping[str, object]]) -> str:
    """Format `records`, of which there is at least one and which have the same keys, as CSV with a header line."""
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow(records[0])
    writer.writerows(map(_escape_formula, record.values()) for record in records)
    return buffer.getvalue()


def _escape_formula(value: object) -> object:
    """Prefix an apostrophe to a string that a spreadsheet would evaluate as a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(FORMULA_PREFIXES) else value


def format_json(records: Iterable[Mapping[str, object]]) -> str:
    """Format `records` as a JSON array with one object per line."""
    return "[\n" + ",\n".join(map(json.dumps, records)) + "\n]\n"


def _split_table(table: Table, column_widths: Sequence[int], max_width: int) -> list[Table]:
    """Split `table` into parts of at most `max_width`, each with the key columns. The last has the footnotes."""
    if table.key_column_count is None:
        return [table]
    key_indices = list(range(table.key_column_count))
    parts = [[*key_indices, table.key_column_count]]
    for index in range(table.key_column_count + 1, len(table.headers)):
        if sum(column_widths[column] for column in (*parts[-1], index)) > max_width:
            parts.append([*key_indices])
        parts[-1].append(index)
    return [
        replace(
            table.select_columns(indices),
            title=f"{table.title}, continued" if position > 0 else table.title,
            footnotes=table.footnotes if position == len(parts) - 1 else [],
        )
        for position, indices in enumerate(parts)
    ]


def format_text(tables: Sequence[Table], width: int) -> str:
    """Format `tables` as plain text for a terminal of `width` columns.

    The layout does not use rich, which takes 1 to 2 ms per row.
    """
    parts = []
    for table in tables:
        if table.key_column_count is None:
            parts.append(table)
            continue
        column_widths = _measure_columns(table)
        if _compute_total_width(column_widths, " ") > width:
            column_widths[table.name_index] = min(column_widths[table.name_index], width // 3)
        parts += _split_table(table, [column_width + 1 for column_width in column_widths], width + 1)
    return "\n".join("".join(f"{line.rstrip()}\n" for line in _format_text_table(part, width)) for part in parts)


def _measure_columns(table: Table) -> list[int]:
    """Return the width of each column. In a table that may be split, a long header wraps."""
    headers = table.headers
    if table.key_column_count is not None:
        headers = [max(_wrap_text(header, MAX_HEADER_WIDTH), key=cell_len) for header in headers]
    lines = [cells for section in table.sections for cells in section]
    return [max(map(cell_len, column)) for column in zip(headers, *lines, strict=True)]


def _compute_total_width(column_widths: Sequence[int], separator: str) -> int:
    return sum(column_widths) + len(separator) * (len(column_widths) - 1)


def _compute_layout(table: Table, max_width: int) -> tuple[list[int], str]:
    """Return the column widths and the separator.

    If the table exceeds `max_width`, the separator, the run id and the attack name are narrowed.
    """
    column_widths = _measure_columns(table)
    if _compute_total_width(column_widths, "  ") <= max_width:
        return column_widths, "  "
    if table.has_column("run"):
        column_widths[-1] = SHORT_ID_LENGTH
    excess_width = _compute_total_width(column_widths, " ") - max_width
    name_width = column_widths[table.name_index]
    column_widths[table.name_index] = min(name_width, max(MIN_NAME_WIDTH, name_width - excess_width))
    return column_widths, " "


def _format_text_table(table: Table, max_width: int) -> Iterator[str]:
    column_widths, separator = _compute_layout(table, max_width)
    omitted_headers = []
    for header in OPTIONAL_COLUMNS:
        if _compute_total_width(column_widths, separator) > max_width and table.has_column(header):
            omitted_headers.append(header)
            table = table.select_columns([index for index, other in enumerate(table.headers) if other != header])
            column_widths, separator = _compute_layout(table, max_width)
    if omitted_headers:
        table = replace(table, footnotes=[*table.footnotes, f"A wider terminal adds: {', '.join(omitted_headers)}."])
    yield from _wrap_text(table.title, max_width)
    yield from _format_text_row(table, table.headers, column_widths, separator)
    for section in table.sections:
        yield "-" * _compute_total_width(column_widths, separator)
        for cells in section:
            yield from _format_text_row(table, cells, column_widths, separator)
    for footnote in table.footnotes:
        if len(footnote) <= max_width:
            yield footnote
        else:
            yield from textwrap.wrap(footnote, max_width, subsequent_indent="  ")


def _format_text_row(table: Table, cells: Sequence[str], column_widths: Sequence[int], separator: str) -> Iterator[str]:
    """Yield the lines of one table row. A run id is truncated, and other cells wrap."""
    if table.has_column("run"):
        cells = [*cells[:-1], cells[-1][: column_widths[-1]]]
    for line_cells in zip_longest(*map(_wrap_text, cells, column_widths), fillvalue=""):
        padded_cells = []
        for index, cell in enumerate(line_cells):
            padding = " " * (column_widths[index] - cell_len(cell))
            padded_cells.append(cell + padding if table.is_text(index) else padding + cell)
        yield separator.join(padded_cells)


def _wrap_text(text: str, width: int) -> list[str]:
    """Wrap `text` into at least one line, breaking after a space, comma, colon or slash where possible."""
    if cell_len(text) <= width:
        return [text.rstrip()]
    lines = [""]
    for word in re.split(r"(?<=[ ,:/])", text):
        if cell_len((lines[-1] + word).rstrip()) <= width:
            lines[-1] += word
        else:
            lines += chop_cells(word, width)
    non_blank_lines = [line.rstrip() for line in lines if line.strip()]
    return non_blank_lines if non_blank_lines else [""]


def format_markdown(tables: Sequence[Table]) -> str:
    """Format `tables` as GitHub Flavored Markdown."""
    blocks = []
    for table in tables:
        alignments = (":--" if table.is_text(index) else "--:" for index in range(len(table.headers)))
        lines = [_format_markdown_row(map(_escape_markdown, table.headers)), _format_markdown_row(alignments)]
        for section in table.sections:
            lines += [_format_markdown_row(map(_escape_markdown, cells)) for cells in section]
        footnotes = "\n".join(f"- {_escape_markdown(footnote)}" for footnote in table.footnotes)
        blocks += [f"### {_escape_markdown(table.title)}", "\n".join(lines), footnotes]
    return "\n\n".join(blocks) + "\n"


def _format_markdown_row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _escape_markdown(text: str) -> str:
    """Escape inline markup, autolinks and emoji codes, and then a leading list marker."""
    escaped = re.sub(r"[\\`*\[\]<>|&~$#@]|(?<![a-z])_|_(?![a-z])|:(?=//|\w+:)|(?<=www)\.", r"\\\g<0>", text)
    return re.sub(r"^(\d*)([-+.)])(?= )", r"\1\\\2", escaped)


def format_latex(tables: Sequence[Table]) -> str:
    """Format `tables` as LaTeX floats that use booktabs."""
    lines = [r"% Needs \usepackage{booktabs}."]
    for table in tables:
        columns = zip(table.headers, *(cells for section in table.sections for cells in section), strict=True)
        column_widths = [2 + max(cell_len(line) for cell in column for line in _stack_cell(cell)) for column in columns]
        column_widths[table.name_index] = LATEX_NAME_WIDTH
        for part in _split_table(table, column_widths, LATEX_WIDTH):
            lines += _format_latex_floats(part)
    return "\n".join(lines)


def _escape_latex(text: str) -> str:
    """Escape special characters, prevent ligatures, and allow a line break after a comma, colon or slash."""
    escaped = text.translate(str.maketrans(LATEX_ESCAPES))
    escaped = re.sub(r"([,:/])(?=[a-zA-Z])", r"\1\\allowbreak{}", escaped)
    return re.sub(r"([-',])(?=\1)", r"\1{}", escaped)


def _stack_cell(cell: str) -> list[str]:
    """Return the lines of a LaTeX cell other than a name. An interval in parentheses goes below its rate."""
    return [line for part in re.split(r" (?=\()", cell) for line in _wrap_text(part, LATEX_HEADER_WIDTH)]


def _format_latex_row(table: Table, cells: Sequence[str]) -> str:
    if table.has_column("run") and len(cells) > 10:
        cells = [*cells[:-1], cells[-1][:SHORT_ID_LENGTH]]
    escaped_cells = []
    for index, cell in enumerate(cells):
        if index == table.name_index:
            escaped_cells.append(rf"\raggedright {_escape_latex(cell)}")
        elif len(lines := _stack_cell(cell)) > 1:
            stacked_lines = r"\\".join(map(_escape_latex, lines))
            escaped_cells.append(rf"\begin{{tabular}}[t]{{@{{}}r@{{}}}}{stacked_lines}\end{{tabular}}")
        else:
            escaped_cells.append(_escape_latex(cell))
    return " & ".join(escaped_cells) + r" \\"


def _format_latex_floats(table: Table) -> Iterator[str]:
    """Yield the lines of `table`. A float cannot break across pages, so a long table becomes several floats."""
    is_splittable, column_count = table.key_column_count is not None, len(table.headers)
    font_size, name_fraction, padding = r"\footnotesize", 0.32, 3.0
    if column_count > 12 and not is_splittable:
        font_size, name_fraction, padding = r"\tiny", 0.16, 1.5
    elif column_count > 10 and not is_splittable:
        font_size, name_fraction, padding = r"\scriptsize", 0.18, 1.5 if column_count == 12 else 2.5
    elif column_count > 8 or (is_splittable and column_count > 5):
        font_size, name_fraction, padding = r"\scriptsize", 0.2, 2 if is_splittable and column_count > 6 else 3
    max_row_count = MAX_ROWS_PER_FLOAT * 2 // 3 if is_splittable else MAX_ROWS_PER_FLOAT  # Cells may have two lines.
    column_types = "".join("l" if table.is_text(index) else "r" for index in range(len(table.headers)))
    column_types = column_types.replace("l", rf"p{{{name_fraction}\linewidth}}", 1)
    rows = [(index == 0, cells) for section in table.sections for index, cells in enumerate(section)]
    for start in range(0, len(rows), max_row_count):
        stop = start + max_row_count
        caption = _escape_latex(table.title)
        if start > 0:
            caption += ", continued"
            yield r"\clearpage"
        yield r"\begin{table}[htbp]"
        yield rf"\centering{font_size}\setlength{{\tabcolsep}}{{{padding}pt}}"
        yield rf"\caption{{{caption}}}"
        yield rf"\begin{{tabular}}{{{column_types}}}"
        yield r"\toprule"
        yield _format_latex_row(table, table.headers)
        for index, (starts_section, cells) in enumerate(rows[start:stop]):
            if starts_section or index == 0:
                yield r"\midrule"
            elif is_splittable:
                yield r"\addlinespace[2pt]"
            yield _format_latex_row(table, cells)
        yield r"\bottomrule"
        yield r"\end{tabular}\par\smallskip\raggedright"
        if stop >= len(rows):
            yield from map(_escape_latex, table.footnotes)
        yield r"\end{table}"
        yield ""
