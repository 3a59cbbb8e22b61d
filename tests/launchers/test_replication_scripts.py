"""The replication's scripts pass their arguments to every command."""

import os
import subprocess
from pathlib import Path

import pytest

LAUNCH_DIRECTORY = Path(__file__).parents[2] / "launch"


@pytest.mark.parametrize("name", ["replication.sh", "open_choices.sh"])
def test_every_command_ends_with_script_arguments(tmp_path, name):
    (tmp_path / "python").write_text("#!/bin/sh\nprintf '<%s>' \"$@\"; echo\n")
    (tmp_path / "python").chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    command = [LAUNCH_DIRECTORY / name, "stage.clip=null", "data_root=/my data"]
    lines = subprocess.check_output(command, env=environment, text=True).splitlines()
    assert len(lines) > 1 and all(line.endswith("<stage.clip=null><data_root=/my data>") for line in lines)
