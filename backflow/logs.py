"""Loggers, and the handler that commands install. Importing this module configures nothing."""

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rich.console import Console


class _ModuleLogger(logging.Logger):
    """Ignores `dictConfig`'s `disable_existing_loggers` and `logging.disable`, which user code in a job may call."""

    disabled = property(lambda _: False, lambda *_: None)

    def isEnabledFor(self, level: int) -> bool:
        return level >= self.getEffectiveLevel()


def get_logger(name: str) -> logging.Logger:
    logger = logging.getLogger(name)
    logger.__class__ = _ModuleLogger
    return logger


def make_console() -> Console:
    """Return a console that prints user text without markup, and never wraps a path."""
    console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
    if not console.is_terminal:
        console.width = 200
    return console


class _CommandHandler(logging.Handler):
    """Writes errors to stderr, warnings and info to stdout, and every level to `log_path`."""

    def __init__(self, log_path: Path | None, label: str) -> None:
        super().__init__()
        self.console, self.log_path, self.label = make_console(), log_path, label

    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage()
        # A full disk must fail a job at a result file and not at its log. Under SLURM, stdout is a log file too.
        with suppress(OSError):
            if record.levelno >= logging.ERROR:
                print(text, file=sys.stderr)
            elif record.levelno >= logging.INFO:
                self.console.print(text if text.startswith(self.label) else f"{self.label}: {text}")
        if self.log_path:
            with suppress(OSError), self.log_path.open("a", encoding="utf-8", errors="replace") as log_file:
                log_file.write(f"{time.strftime('%F %T')} {text}\n")


@contextmanager
def route_logs(log_path: Path | None = None, label: str = "") -> Iterator[None]:
    """Install a command's handler, replacing that of an enclosing block. `label` prefixes each line on stdout."""
    logger = logging.getLogger("backflow")
    handlers, level, propagate = logger.handlers, logger.level, logger.propagate
    logger.handlers = [_CommandHandler(log_path, label), *(h for h in handlers if not isinstance(h, _CommandHandler))]
    logger.setLevel(logging.DEBUG)
    logger.propagate = False  # a root handler of Hydra's or the user's would duplicate every line
    try:
        yield
    finally:
        logger.handlers, logger.propagate = handlers, propagate
        logger.setLevel(level)


def get_progress_console() -> Console | None:
    """Return the handler's console if it can draw progress bars: it is a terminal that no other worker shares."""
    handler = next(iter(logging.getLogger("backflow").handlers), None)
    if isinstance(handler, _CommandHandler) and not handler.label and handler.console.is_terminal:
        return handler.console
    return None
