"""Exit handling for all commands, and `key=value` parsing for the commands that do not use Hydra."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn, TypeVar

from pydantic import BaseModel, ValidationError

from backflow.errors import BackflowError, TargetError, format_user_traceback, to_user_error
from backflow.logs import get_logger, route_logs

logger = get_logger(__name__)
Options = TypeVar("Options", bound=BaseModel)


def parse_path(text: str) -> Path:
    """Return the absolute path that a command-line value names, without Hydra's enclosing quotes."""
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        text = text[1:-1]
    path = Path(os.path.expanduser(text))  # noqa: PTH111, because pathlib's version raises for a name such as ~tmp
    # A link to a file keeps its name: caches link model.safetensors to a blob that has no suffix.
    return path.parent.resolve() / path.name if path.is_file() else path.resolve()


def read_options(options: type[Options], arguments: Sequence[str], command: str) -> Options:
    """Parse `key=value` arguments into `options`, whose docstring and field descriptions are the help."""
    fields = options.model_fields
    keys = "\n".join(f"  {key}={field.default}\n      {field.description}" for key, field in fields.items())
    parser = argparse.ArgumentParser(f"python -m {command}", formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.description, parser.epilog = options.__doc__, f"keys and their defaults:\n{keys}"
    parser.add_argument("settings", nargs="*", metavar="key=value")
    values: dict[str, object] = {}
    for setting in parser.parse_args(arguments).settings:
        key, equals, value = setting.partition("=")
        if not equals:
            raise BackflowError(f"{setting}: expected key=value, with one of the keys {', '.join(fields)}")
        values[key] = parse_path(value) if key in fields and fields[key].annotation is Path else value
    try:
        return options.model_validate(values)
    except ValidationError as error:
        raise to_user_error(error) from None


@route_logs()
def run_main(main: Callable[[Sequence[str]], int], arguments: Sequence[str]) -> int:
    """Run a command's `main` and return its exit code. Expected errors are logged without backflow's stack frames."""
    try:
        return main(arguments)
    except (BackflowError, OSError) as error:
        logger.error("error: %s", error)
    except TargetError as error:
        logger.error("error: %s%s", error, format_user_traceback(error))
    except MemoryError as error:
        logger.error("error: Out of memory. %s", error)
    except KeyboardInterrupt:
        logger.error("Interrupted. Finished work is saved, and the same command continues.")
        return 130
    return 1


def run_and_exit(main: Callable[[Sequence[str]], int]) -> NoReturn:
    sys.exit(run_main(main, sys.argv[1:]))
