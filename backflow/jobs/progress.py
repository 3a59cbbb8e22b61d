"""Progress reporting: a bar on a terminal, periodic log messages elsewhere."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from backflow.logs import get_logger, get_progress_console

logger = get_logger(__name__)
LOG_INTERVAL_S = 15


@contextmanager
def track_progress(description: str, total: int, done_count: int = 0) -> Iterator[Callable[[], None]]:
    """Yield a function to call after each unit of work."""
    console, count = get_progress_console(), done_count
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    bar = Progress(*columns, console=console, transient=True, refresh_per_second=2, speed_estimate_period=1800)
    task_id = bar.add_task(description, total=total, completed=done_count)
    start_time = last_log_time = time.monotonic()

    def advance() -> None:
        nonlocal count, last_log_time
        count, now = count + 1, time.monotonic()
        bar.advance(task_id)
        if now - last_log_time >= LOG_INTERVAL_S:
            remaining = timedelta(seconds=round((now - start_time) / (count - done_count) * max(0, total - count)))
            logger.log(logging.DEBUG if console else logging.INFO, f"{description}: {count}/{total}, {remaining} left")
            last_log_time = now

    with bar if console else nullcontext():
        yield advance
    if count > done_count:
        logger.info("%s: %d in %.1f s", description, count - done_count, time.monotonic() - start_time)
