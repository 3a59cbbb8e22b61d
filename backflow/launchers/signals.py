"""Termination signals as exceptions, so that `finally` blocks save finished work."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

CAUSES = {
    signal.SIGINT: "interrupted by Ctrl-C",
    signal.SIGTERM: "terminated by SIGTERM",
    signal.SIGHUP: "its terminal was closed",
    signal.SIGUSR2: "reached its time limit",
}


class Terminated(SystemExit):
    def __init__(self, number: int) -> None:
        super().__init__(128 + number)
        self.signal = signal.Signals(number)


def _handle_signal(number: int, _: FrameType | None) -> None:
    for other in CAUSES:  # a second signal must not interrupt the saving
        if signal.getsignal(other) is _handle_signal:
            signal.signal(other, signal.SIG_IGN)
    raise KeyboardInterrupt if number == signal.SIGINT else Terminated(number)


@contextmanager
def raise_on_signals(*extra_signals: signal.Signals) -> Iterator[None]:
    """Only the first signal raises. Where these blocks nest, later ones are ignored until the outermost exits."""
    numbers = [signal.SIGINT, signal.SIGTERM, *extra_signals]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup sets SIG_IGN
        numbers.append(signal.SIGHUP)
    previous = {n: signal.signal(n, _handle_signal) for n in numbers if signal.getsignal(n) is not _handle_signal}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def describe_signal(interruption: BaseException) -> str:
    if isinstance(interruption, KeyboardInterrupt):
        return CAUSES[signal.SIGINT]
    return CAUSES[interruption.signal] if isinstance(interruption, Terminated) else f"it exited with {interruption}"
