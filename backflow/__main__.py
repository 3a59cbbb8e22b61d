"""The `backflow` console script, which is also `python -m backflow`."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

from backflow.cli import run_main

# Each command's module, which is imported on use, and its summary.
COMMANDS = {
    "run": ("backflow.run", "measure back-flow in one job or in a sweep"),
    "status": ("backflow.status", "show what is done, and the command that finishes the rest"),
    "aggregate": ("backflow.aggregate", "write the tables, figures and report"),
    "kernel": ("backflow.kernel.__main__", "predict the loss gap of feedback alignment from early kernels"),
    "merge": ("backflow.merge", "join output directories"),
}


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = argparse.ArgumentParser("backflow", description="`backflow COMMAND --help` lists a command's keys.")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (_, summary) in COMMANDS.items():
        subparsers.add_parser(name, help=summary)
    module_name, _ = COMMANDS[parser.parse_args(arguments[:1]).command]
    return run_main(import_module(module_name).main, arguments[1:])


if __name__ == "__main__":
    sys.exit(main())
