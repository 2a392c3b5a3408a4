"""Progress bars, on standard error."""

import sys
from contextlib import AbstractContextManager, redirect_stderr

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn


def _build_console() -> Console:
    return Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def is_interactive() -> bool:
    """Return whether standard error is a terminal or a notebook, where progress bars are shown."""
    console = _build_console()
    return console.is_terminal or console.is_jupyter


def bypass_stderr_redirection() -> AbstractContextManager[object]:
    """Let a library draw its own progress bar within the block.

    An active `Progress` redirects `sys.stderr`, and would print each update of that bar on a new line.
    """
    return redirect_stderr(getattr(sys.stderr, "rich_proxied_file", sys.stderr))


def build_progress() -> Progress:
    """Return a transient progress display, which is disabled unless `is_interactive()`."""
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TimeRemainingColumn(),
        TextColumn("left"),
        console=_build_console(),
        redirect_stdout=False,
        transient=True,
        disable=not is_interactive(),
        speed_estimate_period=600,
    )
