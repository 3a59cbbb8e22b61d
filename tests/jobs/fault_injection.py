"""User code with injected faults. `FAULT=metric,9,SIGKILL` sends that signal at the metric's ninth call."""

import os
import signal
import time
from collections import Counter
from pathlib import Path

import torch

from backflow.protocol.divergences import tv
from backflow.vision.backbones import mlp

call_counts = Counter()


def _inject_fault(site):
    call_counts[site] += 1
    fault_site, count, fault = os.environ.get("FAULT", ",0,").split(",")
    if (fault_site, int(count)) != (site, call_counts[site]):
        return
    if fault == "memory":
        torch.empty(2**60, dtype=torch.uint8)
    elif fault == "block":
        Path("blocked").touch()
        time.sleep(300)
    else:
        signal.raise_signal(signal.Signals[fault])


def faulty_metric(p, q):
    _inject_fault("metric")
    return tv(p, q)


def build_faulty_model(classes):
    network = mlp(classes, width=16)
    network.register_forward_pre_hook(lambda module, _: _inject_fault("training") if module.training else None)
    return network


def build_unstable_optimizer(model, lr, momentum, weight_decay, limit):
    """SGD whose step gives NaN at any rate above `limit`."""

    def inject_nan(optimizer, *_):
        if optimizer.param_groups[0]["lr"] > limit:
            optimizer.param_groups[0]["params"][-1].data.fill_(torch.nan)

    optimizer = torch.optim.SGD(model.parameters(), lr, momentum, weight_decay=weight_decay, fused=True)
    optimizer.register_step_post_hook(inject_nan)
    return optimizer
