"""`backflow.measure` on every optimizer of four third-party packages, against a replay that takes no snapshot.

python -m benchmarks.optimizer_coverage [--write docs/optimizers.md] [NAME ...]

It needs the extra `optimizers`. It fails if a result differs from the replay, or if a call changes later training.
"""

import argparse
import random
import re
import sys
import warnings
from collections import Counter, deque
from contextlib import redirect_stdout
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from torch import nn

import backflow
from backflow.protocol.rng import derive_seed, seed_global_rngs
from benchmarks.reference import compute_distances, cross_entropy

PACKAGES = ("timm", "pytorch_optimizer", "schedulefree", "prodigyopt")
BREAKS = ("none", "reset", "mean")
MATCHES, UNUSABLE = "equals the replay", "does not train in a plain loop"
REQUIRED_OPTIONS = {"ranger21": {"num_iterations": 100}, "dadaptsgd": {"lr": 1.0, "d0": 0.01}}
SECOND_ORDER = ("adahessian", "sophiah")  # these differentiate the gradient, so they are measured through step=
TABLE_MARKER = "<!-- Written by benchmarks.optimizer_coverage -->"

_generator = torch.Generator().manual_seed(0)
HISTORY, A, A_PRIME, B = (
    [(torch.randn(16, 6, generator=_generator), torch.randint(4, (16,), generator=_generator)) for _ in range(count)]
    for count in (7, 4, 4, 4)
)
PROBE = torch.randn(32, 6, generator=_generator)


def list_builders():
    """Yield (package, name, a function from a model to its optimizer), with each package's default settings."""
    import prodigyopt
    import pytorch_optimizer
    import schedulefree
    import timm.optim

    for name in [*timm.optim.list_optimizers(), "lookahead_adamw"]:
        yield "timm", name, partial(timm.optim.create_optimizer_v2, opt=name, lr=0.01)
    for name in pytorch_optimizer.get_supported_optimizers():
        options = {"lr": 0.01} | REQUIRED_OPTIONS.get(name, {})
        yield "pytorch_optimizer", name, partial(pytorch_optimizer.create_optimizer, optimizer_name=name, **options)
    for name, kind in vars(schedulefree).items():
        if isinstance(kind, type) and "Wrapper" in name:
            yield "schedulefree", name, lambda model, kind=kind: kind(torch.optim.SGD(model.parameters(), 0.01))
        elif isinstance(kind, type):
            yield "schedulefree", name, lambda model, kind=kind: kind(model.parameters(), lr=0.01)
    yield "prodigyopt", "Prodigy", lambda model: prodigyopt.Prodigy(model.parameters(), d0=1e-3)


def set_mode(optimizer, mode):
    if hasattr(optimizer, "train") and hasattr(optimizer, "eval"):
        getattr(optimizer, mode)()
    return optimizer


def run_step(model, optimizer, batch):
    model.zero_grad()
    cross_entropy(model, batch).backward(create_graph=type(optimizer).__name__.lower() in SECOND_ORDER)
    optimizer.step()


def train_phase(model, optimizer, batches, phase):
    for index, batch in enumerate(batches):
        seed_global_rngs(derive_seed(0, 0, phase, index))  # as in repeat 0, for optimizers that add noise
        run_step(model, optimizer, batch)
    return model, optimizer


def start_training(build_optimizer):
    seed_global_rngs(0)
    model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 4))
    return train_phase(model, set_mode(build_optimizer(model), "train"), HISTORY, "history")


def average_in_place(first, second, visited, addresses):
    """Average all numbers in two optimizers of the same structure. Returns the replacement for an immutable value."""
    if isinstance(first, int | float) and first != second:
        return (first + second) / 2
    if id(first) in visited or isinstance(first, nn.Module | type | random.Random):
        return None
    visited[id(first)] = first
    if isinstance(first, torch.Tensor | np.ndarray):
        if not isinstance(first, torch.Tensor) or first.untyped_storage().data_ptr() not in addresses:
            first[...] = second[...] = (first + second) / 2 if (first != second).any() else first
        return None
    if hasattr(first, "__dict__") and not isinstance(first, dict):
        first, second = vars(first), vars(second)
    if isinstance(first, dict | list | tuple | deque):
        keys = zip(*(list(x) if isinstance(x, dict) else range(len(x)) for x in (first, second)), strict=True)
        for key, other_key in keys:
            if (value := average_in_place(first[key], second[other_key], visited, addresses)) is not None:
                first[key] = second[other_key] = value
    return None


def replay_distance(build_optimizer, break_name=None):
    """TV after A, or after a break and B. Each call trains new models from the first step."""
    branches = [train_phase(*start_training(build_optimizer), batches, "a") for batches in (A, A_PRIME)]
    if break_name == "reset":
        branches = [(model, set_mode(build_optimizer(model), "train")) for model, _ in branches]
    elif break_name == "mean":
        with torch.no_grad():
            addresses = {weight.untyped_storage().data_ptr() for weight in branches[0][0].parameters()}
            average_in_place(branches[0][1], branches[1][1], {}, addresses)
    for model, optimizer in branches:
        set_mode(train_phase(model, optimizer, B if break_name else [], "b")[1], "eval")
    return compute_distances(*(model(PROBE).detach().double().softmax(-1) for model, _ in branches))["tv"]


def classify_optimizer(build_optimizer):
    try:
        undisturbed, _ = train_phase(*start_training(build_optimizer), A, "a")
        if not np.isfinite(d1 := replay_distance(build_optimizer)) or not d1:
            return f"{UNUSABLE}: D1 is {d1}"
    except Exception as error:
        return f"{UNUSABLE}: {type(error).__name__}"
    refusals = []
    for name in BREAKS:
        model, optimizer = start_training(build_optimizer)
        is_second_order = type(optimizer).__name__.lower() in SECOND_ORDER
        options = {"repeats": 1, "step": partial(run_step, model, optimizer) if is_second_order else None}
        try:
            result = backflow.measure(model, optimizer, lambda _: (A, A_PRIME, B), PROBE, breaks=name, **options)
        except backflow.BackflowError as error:
            refusals.append(re.split(r"\. ", str(error))[0])
        else:
            actual, expected = result.rows[["d1", "d2"]].iloc[0].tolist(), [d1, replay_distance(build_optimizer, name)]
            if not np.allclose(actual, expected, rtol=1e-4, atol=0):
                return f"WRONG under {name}: {actual}, expected {expected}"
        if not all(map(torch.equal, train_phase(model, optimizer, A, "a")[0].parameters(), undisturbed.parameters())):
            return f"WRONG: {name} changed later training"
    return f"refused: {'; '.join(dict.fromkeys(refusals))}" if refusals else MATCHES


def format_table(outcomes):
    counts = Counter(outcome.partition(":")[0] for outcome in outcomes.values())
    usable_count = len(outcomes) - counts[UNUSABLE]
    lines = [
        f"{counts[MATCHES]} of the {usable_count} optimizers that train in a plain loop equal the replay under all "
        f"three default breaks, and the number refused under at least one is {counts['refused']}.",
        "",
        "| Package | Outcome | Optimizers |",
        "| --- | --- | --- |",
    ]
    names = {}
    for (package, name), outcome in sorted(
        outcomes.items(), key=lambda item: (item[0][0], item[1] != MATCHES, item[1])
    ):
        names.setdefault((package, outcome), []).append(f"`{name}`")
    lines += [f"| {key[0]} {version(key[0])} | {key[1]} | {', '.join(group)} |" for key, group in names.items()]
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--write", type=Path, help="a page whose text after the marker is replaced by the table")
    options, outcomes = parser.parse_args(), {}
    warnings.simplefilter("ignore")
    for package, name, build_optimizer in list_builders():
        if not options.names or name in options.names:
            with redirect_stdout(None):  # some optimizers print
                outcomes[package, name] = classify_optimizer(build_optimizer)
    print(table := format_table(outcomes))
    if options.write:
        introduction = options.write.read_text(encoding="utf-8").partition(TABLE_MARKER)[0]
        options.write.write_text(f"{introduction}{TABLE_MARKER}\n\n{table}\n", encoding="utf-8")
    return int(any(outcome.startswith("WRONG") for outcome in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
