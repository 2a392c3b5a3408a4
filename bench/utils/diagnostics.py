"""Shows the log of the `bench` logger on the command line.

The Python API configures no logging, so Python's last-resort handler shows its warnings.
"""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import override


class _StandardErrorHandler(logging.Handler):
    """Looks up `sys.stderr` for each record, because a progress bar redirects it to print above the bar."""

    @override
    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr)


@contextmanager
def show_diagnostics() -> Iterator[None]:
    """Write records of level INFO and above to standard error, and to no other handler, within the block."""
    logger, handler = logging.getLogger("bench"), _StandardErrorHandler()
    level, propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate
