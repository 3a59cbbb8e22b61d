"""The errors that commands report to users."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import ValidationError

TRACEBACK_HEADER = "\nTraceback (most recent call last):\n"
# The packages that a job calls. A stack frame outside them and the standard library is user code.
_LIBRARIES = {"backflow", "filelock", "numpy", "pandas", "pyarrow", "safetensors", "torch", "torchvision"}


class BackflowError(ValueError):
    """An error in the input or the environment. Its message says what to do, so commands print no traceback."""


class TargetError(Exception):
    """A `_target_` failed at import or in preflight. `__cause__` is the original exception."""


@contextmanager
def wrap_target_errors(context: str) -> Iterator[None]:
    try:
        yield
    except (BackflowError, TargetError):
        raise
    except Exception as error:
        raise TargetError(f"{context}: {type(error).__name__}: {error}") from error


@contextmanager
def collect_errors(messages: list[str]) -> Iterator[None]:
    """Append the message of a `BackflowError` to `messages` instead of raising it."""
    try:
        yield
    except BackflowError as error:
        messages.append(str(error))


def format_user_traceback(error: BaseException) -> str:
    """Return the traceback from its first frame in user code on, or "" if it has none or is a `BackflowError`."""
    if isinstance(error, TargetError) and error.__cause__:
        error = error.__cause__
    entry, libraries = error.__traceback__, _LIBRARIES | sys.stdlib_module_names
    while entry and entry.tb_frame.f_globals.get("__name__", "").partition(".")[0] in libraries:
        entry = entry.tb_next
    if isinstance(error, BackflowError) or not (entry or isinstance(error, SyntaxError)):
        return ""
    return TRACEBACK_HEADER + "".join([*traceback.format_tb(entry), *traceback.format_exception_only(error)]).rstrip()


def to_user_error(error: ValidationError, prefix: str = "") -> BackflowError:
    """Restate pydantic's errors in command-line syntax: `key=value: what is allowed`."""
    lines = []
    for detail in error.errors():
        key = prefix + ".".join(str(part) for part in detail["loc"])
        message = detail["msg"].removeprefix("Value error, ")
        if detail["type"] == "extra_forbidden":
            lines.append(f"{key}: unknown key; see --help")
        elif detail["type"] == "missing":
            lines.append(f"{key}: a value is required")
        elif detail["loc"] and not isinstance(detail["input"], dict):
            lines.append(f"{key}={detail['input']}: {message}")
        else:
            lines.append(f"{key}: {message}" if key else message)
    return BackflowError("\n".join(lines))
