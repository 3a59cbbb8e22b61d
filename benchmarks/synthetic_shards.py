"""Synthetic results with known true values, in the store's formats, for the statistics' tests and benchmark."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from backflow.stats.groups import summarise
from backflow.stats.labels import format_override
from backflow.stats.published import REGIMES, get_paper_settings
from backflow.store.filesystem import hash_json
from backflow.store.shards import CURVES, DIAGNOSTICS, SHARDS, Group, GroupWriter

SCALES = {"tv": 1.0, "js": 0.3, "hellinger": 0.8}  # each metric's magnitude relative to TV
MODELS = ("smallcnn", "resnet18", "vgg11", "mobilenetv2", "vit_b16")
HORIZON = (0, 1, 2, 4, 8, 16, 32)


def make_job_group(break_name: str = "none", changes: dict[str, Any] | None = None, **names: str) -> Group:
    """Return a job's group with the paper's settings, overridden by `changes`."""
    variant = ", ".join(format_override(key, value) for key, value in (changes or {}).items())
    defaults = {"dataset": "cifar100", "model": "smallcnn", "regime": "standard", "stage": "early", "optimizer": "sgd"}
    names = {"experiment": "", **defaults, "variant": variant, "break": break_name} | names
    settings = get_paper_settings(names["regime"] if names["regime"] in REGIMES else "standard") | {
        "data": hash_json(names["dataset"]),
        "model._target_": names["model"],
        "optimizer._target_": names["optimizer"],
    }
    return Group(names=names, settings=settings | (changes or {}), break_settings={"_target_": break_name})


def make_library_group(name: str, step: int | None, break_name: str = "none") -> Group:
    names = dict.fromkeys(("experiment", "dataset", "regime", "stage", "variant"), "")
    names |= {"model": name, "optimizer": "AdamW", "break": break_name}
    return Group(names=names, settings={"name": name, "step": step}, break_settings={"_target_": break_name}, step=step)


@dataclass
class SyntheticGroup:
    """One group whose true mean Δ in TV is `delta`. The breaks of a set-up share most of their noise."""

    group: Group = field(default_factory=make_job_group)
    delta: float = 0.02
    d1: float = 0.3
    between: float = 0.004  # the standard deviation of Δ between seeds
    within: float = 0.02  # the standard deviation of Δ between the repeats of one seed
    seeds: int = 5
    repeats: int = 16
    metrics: Sequence[str] = ("tv",)
    run: str = ""
    draw: int = 0  # the random seed of the noise

    def make_rows(self) -> pd.DataFrame:
        setup_rng, group_rng = self._make_generator(self.group.setup), self._make_generator(self.group.id)
        shape = (self.seeds, self.repeats)
        d1 = (self.d1 * setup_rng.lognormal(0, 0.05, shape)).ravel()
        delta = (
            self.delta
            + (0.96 * self._sample_noise(setup_rng, shape) + 0.28 * self._sample_noise(group_rng, shape)).ravel()
        )
        base = self._make_key_rows(repeat=range(self.repeats)).assign(
            tv_delta=delta,
            status="ok",
            lr_scale=1.0,
            update_ratio=1.0,
            base_accuracy=0.4,
            base_quality="ok",
            device="cpu",
            threads=1,
        )
        scales = {metric: SCALES.get(metric, 1.0) for metric in self.metrics}
        rows = pd.concat(
            base.assign(metric=name, d1=scale * d1, d2=scale * (d1 + delta), delta=scale * delta)
            for name, scale in scales.items()
        ).reset_index(drop=True)
        return rows.assign(setup=self.group.setup, step=self.group.step, **self.group.names)

    def make_diagnostics(self) -> pd.DataFrame:
        generator = self._make_generator(self.group.id)
        true_values = {("noncommutation", "", k): (0.02 + 0.1 * abs(self.delta)) * k for k in range(1, 7)}
        true_values |= {("cka", "before", 0): 0.85, ("cka", "after", 0): 0.85 - 0.8 * self.delta}
        gap = 1 + 8 * self.delta
        corners = {"a": (-2, 1), "a_prime": (-2, -1), "ab": (2, gap), "a_prime_b": (2, -gap)}
        true_values |= {("pca", label, k): point[k - 1] for label, point in corners.items() for k in (1, 2)}
        if self.group.names["break"] == "none":
            true_values |= {("alignment", label, 0): 0.3 + 3 * self.delta for label in ("a", "a_prime")}
        records = [(*key, value) for key, value in true_values.items()]
        values = pd.DataFrame(records, columns=["diagnostic", "label", "k", "value"])
        rows = self._make_key_rows().merge(values, how="cross")
        return rows.assign(value=rows["value"] * generator.normal(1, 0.04, len(rows)))

    def make_curves(self, decay: float = 0.9, effect: float = 0.02, noise: float = 0.1) -> pd.DataFrame:
        """Return a persistence curve and, without a break, a memory curve with true mean `effect · decay^h`."""
        generator = self._make_generator(self.group.id)
        points = self._make_key_rows(repeat=range(self.repeats), h=HORIZON).assign(metric="tv")
        jitter = generator.normal(0, noise, len(points))
        distance = (self.d1 + self.delta) * (0.99 ** points["h"] + jitter)
        persistence = points.assign(curve="persistence", lag=0, value=distance)
        memory = points.assign(curve="memory", lag=2, value=effect * (decay ** points["h"] + jitter))
        has_memory = self.group.names["break"] == "none"
        return pd.concat([persistence, memory], ignore_index=True) if has_memory else persistence

    def write(self, out: Path, diagnostics: bool = False, decay: float | None = None) -> Path:
        writer = GroupWriter(out, self.group, {"synthetic": True})
        if diagnostics:
            writer.write(DIAGNOSTICS, self.make_diagnostics())
        if decay is not None:
            writer.write(CURVES, self.make_curves(decay))
        return writer.write(SHARDS, self.make_rows())

    def _make_generator(self, key: str) -> np.random.Generator:
        return np.random.default_rng(int(hash_json([key, self.run, self.draw]), 16))

    def _sample_noise(self, generator: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
        return generator.normal(0, self.between, (shape[0], 1)) + generator.normal(0, self.within, shape)

    def _make_key_rows(self, **levels: Sequence[int]) -> pd.DataFrame:
        rows = pd.MultiIndex.from_product([range(self.seeds), *levels.values()], names=["seed", *levels])
        rows = rows.to_frame(index=False)
        base = hash_json([self.group.names["dataset"], self.group.names["model"], self.run, self.group.step])
        return rows.assign(group=self.group.id, run=self.run, start_hash=base + rows["seed"].astype(str))


def make_grid(
    datasets: Sequence[str] = ("cifar100", "imagenette"),
    models: Sequence[str] = MODELS,
    breaks: Sequence[str] = ("none", "reset"),
    repeats: int = 128,
) -> Iterator[SyntheticGroup]:
    """Yield a grid of groups. The default has the paper's size: 100 groups × 5 seeds × 128 repeats × 3 metrics."""
    generator = np.random.default_rng(0)
    for dataset, model in itertools.product(datasets, models):
        offset = generator.normal(0, 0.03)
        for regime, (k, _, momentum, *_) in REGIMES.items():
            momentum_effect = 0.008 * k * momentum + generator.normal(0, 0.008)
            for break_name in breaks:
                group = make_job_group(break_name, experiment="paper", dataset=dataset, model=model, regime=regime)
                delta = offset - 0.02 + momentum_effect * {"none": 1, "reset": 0}.get(break_name, 0.3)
                parameters = dict.fromkeys(("delta", "d1", "between", "within"), 0.0) if k == 1 else {"delta": delta}
                yield SyntheticGroup(group, repeats=repeats, metrics=tuple(SCALES), **parameters)


def measure_coverage(repeats: int, cases: int = 5000, between: float = 0.01, within: float = 0.02) -> dict[str, float]:
    """Return each kind of interval's coverage over `cases` five-seed groups with a true mean of 0."""
    generator = np.random.default_rng(0)
    rows = SyntheticGroup(repeats=repeats).make_rows()
    delta = generator.normal(0, between, (cases, 5, 1)) + generator.normal(0, within, (cases, 5, repeats))
    ids = np.arange(cases).repeat(len(rows)).astype(str)
    rows = rows.iloc[np.tile(rows.index, cases)].reset_index(drop=True)
    rows = rows.assign(group=ids, setup=ids, delta=delta.ravel())
    summary = summarise(rows.assign(d2=rows["d1"] + rows["delta"]))
    kinds = {"default": "ci", "pooled": "pooled_ci"}
    return {kind: ((summary[f"{ci}_low"] <= 0) & (summary[f"{ci}_high"] >= 0)).mean() for kind, ci in kinds.items()}
