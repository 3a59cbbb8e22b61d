"""Records of the requested sweeps (`<out>/sweeps`), and of job submissions and attempts (`<out>/jobs`)."""

import getpass
import json
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, TypeVar

from filelock import BaseFileLock, Timeout
from pydantic import BaseModel, Field, ValidationError

from backflow.errors import BackflowError, to_user_error
from backflow.store.filesystem import (
    add_format_version,
    check_version,
    get_lock,
    hash_json,
    is_disk_full_error,
    write_json,
)

AttemptState = Literal["running", "done", "failed", "stopped"]
Record = TypeVar("Record", bound=BaseModel)
REPORT_JOB_ID = "report"  # the job id under which the SLURM job that writes the report is recorded
DISK_FULL_CAUSE = "The disk was full, or a quota was reached. Free some space and run the command again."


class Sweep(BaseModel):
    """A command and its serialised jobs. The file name is a content hash, so a queued job's record never changes."""

    command: str
    jobs: list[dict[str, Any]] = Field(min_length=1)


class Submission(BaseModel):
    slurm_id: str
    user: str = Field(default_factory=getpass.getuser)
    log: str  # relative to `out`, as in an attempt
    after: list[str] = Field(default_factory=list)  # the ids of the SLURM jobs that it depends on
    time: float = Field(default_factory=time.time)


class Attempt(BaseModel):
    state: AttemptState
    log: str
    cause: str = ""
    slurm_id: str | None = None
    time: float = Field(default_factory=time.time)


@contextmanager
def wrap_parse_errors(path: Path) -> Iterator[None]:
    """Convert a parsing or validation error to a `BackflowError` that reports the record at `path` as corrupt."""
    try:
        yield
    except BackflowError:
        raise
    except ValueError as error:
        cause = "; ".join(str(to_user_error(error)).splitlines()) if isinstance(error, ValidationError) else error
        raise BackflowError(f"{path} is corrupt ({cause}). Delete it; it contains no results.") from error


def _read_record(path: Path, record_type: type[Record]) -> Record:
    with wrap_parse_errors(path):
        return record_type.model_validate(check_version(path, json.loads(path.read_bytes())))


def get_sweep_path(out: Path, sweep_id: str) -> Path:
    return out / "sweeps" / f"{sweep_id}.json"


def write_sweep(out: Path, sweep: Sweep) -> str:
    sweep_id = hash_json(sweep.model_dump())
    write_json(get_sweep_path(out, sweep_id), add_format_version(sweep.model_dump()))
    return sweep_id


def read_sweep(out: Path, sweep_id: str) -> Sweep:
    return _read_record(get_sweep_path(out, sweep_id), Sweep)


def read_sweep_times(out: Path) -> dict[str, float]:
    """Return the time at which each sweep's command was last run, by sweep id, oldest first."""
    times = {path.stem: path.stat().st_mtime for path in (out / "sweeps").glob("[!.]*.json")}
    return dict(sorted(times.items(), key=lambda item: item[1]))


def get_sweep_lock(out: Path, sweep_id: str) -> BaseFileLock:
    return get_lock(out, f"sweep-{sweep_id}")


def get_job_lock(out: Path, job_id: str) -> BaseFileLock:
    """Return the lock that the process running the job holds."""
    return get_lock(out, f"job-{job_id}")


@contextmanager
def hold_sweep_lock(out: Path, sweep_id: str) -> Iterator[None]:
    """Mark the sweep as running for the duration of the block."""
    with ExitStack() as stack:
        with suppress(Timeout):  # another process with the same command already holds the lock
            stack.enter_context(get_sweep_lock(out, sweep_id).acquire(timeout=0.5))
        yield


def is_locked(lock: BaseFileLock) -> bool:
    try:
        with lock.acquire(timeout=0.1):  # long enough for a concurrent is_locked call to finish
            return False
    except Timeout:
        return True
    except OSError:  # the directory is not writable
        return False


def _get_record_path(out: Path, job_id: str, record_type: type[BaseModel]) -> Path:
    return out / "jobs" / f"{job_id}.{record_type.__name__.lower()}.json"


def write_record(out: Path, job_id: str, record: Submission | Attempt) -> None:
    write_json(_get_record_path(out, job_id, type(record)), add_format_version(record.model_dump()))


def write_attempt(out: Path, job_id: str, attempt: Attempt) -> None:
    """On a full disk, leave an empty record: it needs no space, whereas the previous one would give a wrong cause."""
    with suppress(OSError):  # the job's own error takes precedence
        try:
            write_record(out, job_id, attempt)
        except OSError as error:
            if is_disk_full_error(error):
                _get_record_path(out, job_id, Attempt).open("wb").close()


def read_submission(out: Path, job_id: str) -> Submission | None:
    path = _get_record_path(out, job_id, Submission)
    return _read_record(path, Submission) if path.exists() else None


def read_attempt(out: Path, job_id: str) -> Attempt | None:
    path = _get_record_path(out, job_id, Attempt)
    if path.exists() and not (stat := path.stat()).st_size:
        return Attempt(state="failed", log="", cause=DISK_FULL_CAUSE, time=stat.st_mtime)
    return _read_record(path, Attempt) if path.exists() else None


def list_attempt_files(out: Path) -> list[Path]:
    """Return the path of every job's attempt record."""
    return sorted((out / "jobs").glob("[!.]*.attempt.json"))


def get_log_path(name: str) -> str:
    """Return a path relative to `out`, so that the output directory can be moved."""
    return f"logs/{name}.log"
