"""The shell command that finishes a recorded sweep."""

import shlex
import shutil
from pathlib import Path

from backflow.config.arguments import build_parser
from backflow.jobs.upgrade import get_resume_command
from backflow.store.relocation import get_original_out, relocate_path
from backflow.store.sweeps import Sweep


def format_finish_command(sweep: Sweep, sweep_id: str, out: Path) -> str:
    """Return the recorded command if it still writes to `out`, and otherwise one that resumes the recorded jobs.

    The latter needs neither the option files nor the original data, which may have stayed on another machine.
    """
    _, directory, _, _, _, module, *arguments = shlex.split(sweep.command)  # cd DIRECTORY && python -m MODULE
    if get_original_out(sweep) == out and Path(directory).is_dir():
        return get_resume_command(sweep)
    flags, _ = build_parser(module, "").parse_known_intermixed_args(arguments)
    words = ["python", "-m", module, "--resume", sweep_id, f"out={out}"]
    launcher_overrides = [line for line in flags.overrides if line.lstrip("+~").startswith("hydra")]
    if launcher_overrides and shutil.which("sbatch"):
        words += launcher_overrides
        if flags.config_dir:  # it may define the launcher
            config_directory = Path(directory, Path(flags.config_dir).expanduser())
            words.append(f"--config-dir={relocate_path(str(config_directory), sweep, out)}")
    directory = relocate_path(directory, sweep, out)
    return (f"cd {shlex.quote(directory)} && " if Path(directory).is_dir() else "") + shlex.join(words)
