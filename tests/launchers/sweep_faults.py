"""A metric that injects a fault into chosen jobs once they have finished a few repeats."""

import os
import signal
import time
from collections import Counter
from pathlib import Path

from backflow.protocol.divergences import tv

CALLS_BEFORE_FAULT = 4  # D1 and D2 of two repeats under one break
call_counts = Counter()


def faulty_tv(p, q, job):
    """Perform the action in the file `fault-<job>` beside this module, while that file exists."""
    fault = Path(__file__).with_name(f"fault-{job}")
    call_counts[job] += 1
    if fault.exists() and call_counts[job] > CALLS_BEFORE_FAULT and os.environ["FAULT_EXEMPT_PID"] != str(os.getpid()):
        action = fault.read_text()
        if action == "raise":
            raise RuntimeError("injected metric error")
        if action == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        fault.with_suffix(".reached").write_text(str(os.getpid()))
        while fault.exists():
            time.sleep(0.1)
    return tv(p, q)
