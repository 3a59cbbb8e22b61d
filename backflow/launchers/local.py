"""Running jobs on this machine. In a sweep each worker is a separate process, so that a crash fails only one job."""

import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from multiprocessing.connection import Connection, wait
from typing import Any

from backflow.errors import TRACEBACK_HEADER
from backflow.jobs.job import Job, collect_prerequisites
from backflow.launchers.execution import Failure, execute_job
from backflow.launchers.signals import raise_on_signals
from backflow.logs import get_logger

logger = get_logger(__name__)


def run_locally(jobs: Sequence[Job]) -> list[Failure]:
    worker_count = jobs[0].common.workers
    if len(jobs) == 1 and worker_count == 1:
        logger.info(jobs[0].label)
        return [(jobs[0], message)] if (message := execute_job(jobs[0])) else []
    pool = [_Worker(index, worker_count) for index in range(worker_count)]
    with raise_on_signals():
        try:
            if worker_count > 1:  # shared prerequisites first, so that no worker waits for another
                _run_in_pool(collect_prerequisites(jobs), pool, "Base checkpoint")
            return _run_in_pool(jobs, pool, "Job")
        finally:
            _terminate_workers(pool)


def _run_in_pool(jobs: Sequence[Job], pool: list["_Worker"], title: str) -> list[Failure]:
    pending, idle, busy, failures = deque(jobs), deque(pool), dict[Any, tuple[_Worker, Job]](), []
    while pending or busy:
        while pending and idle:
            worker, job = idle.popleft(), pending.popleft()
            logger.info("\n%s %d of %d: %s", title, len(jobs) - len(pending), len(jobs), job.label)
            busy[worker.send_job(job)] = worker, job
        for connection in wait(list(busy)):
            worker, job = busy.pop(connection)
            if message := worker.receive_error():
                logger.warning("%s failed: %s", job.label, message.partition(TRACEBACK_HEADER)[0])
                failures.append((job, message))
            idle.append(worker)
    return failures


class _Worker:
    def __init__(self, index: int, worker_count: int) -> None:
        self.arguments = (index, worker_count)
        self.process: Any = None
        self.connection: Connection

    def send_job(self, job: Job) -> Connection:
        if not (self.process and self.process.is_alive()):
            context = multiprocessing.get_context("spawn")
            self.connection, child_connection = context.Pipe()
            self.process = context.Process(target=_serve_jobs, args=(child_connection, *self.arguments))
            self.process.start()
            child_connection.close()
        with suppress(ConnectionError):  # the process has just exited, which `receive_error` reports
            self.connection.send(job)
        return self.connection

    def receive_error(self) -> str | None:
        try:
            message = self.connection.recv()
        except (EOFError, ConnectionError):
            self.process.join()
            code = self.process.exitcode
            return f"its process was killed by {signal.Signals(-code).name}" if code < 0 else f"it exited with {code}"
        if message:  # a GPU stays unusable in a process where it has failed
            _terminate_workers([self])
        return message


def _terminate_workers(workers: list[_Worker]) -> None:
    processes = [worker.process for worker in workers if worker.process]
    for process in processes:
        process.terminate()
    for process in processes:
        process.join()


def _serve_jobs(connection: Connection, index: int, worker_count: int) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    with suppress(EOFError, ConnectionError, KeyboardInterrupt):
        while True:
            job = connection.recv()
            if worker_count > 1 and job.common.device in ("auto", "cuda"):
                _select_gpu(index)
            message = execute_job(job, worker_count)
            sys.stdout.flush()
            connection.send(message)


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)


@cache
def _select_gpu(index: int) -> None:
    """Hide the other GPUs before CUDA initialises, so that this worker allocates no memory on them."""
    import torch

    if gpu_count := torch.cuda.device_count():  # this call does not initialise CUDA
        os.environ["CUDA_VISIBLE_DEVICES"] = assign_gpu(index, gpu_count, os.environ.get("CUDA_VISIBLE_DEVICES"))


def assign_gpu(worker_index: int, gpu_count: int, visible: str | None) -> str:
    """Assign GPUs round-robin. `visible` is the value of CUDA_VISIBLE_DEVICES.

    >>> [assign_gpu(index, 2, None) for index in range(3)], [assign_gpu(index, 2, "5, 3") for index in range(3)]
    (['0', '1', '0'], ['5', '3', '5'])
    """
    return visible.split(",")[worker_index % gpu_count].strip() if visible else str(worker_index % gpu_count)
