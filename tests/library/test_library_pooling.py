"""Saved results are pooled only if they agree in what was measured, or are declared replicates."""

import argparse
import functools
import itertools
import pickle
import time

import library_cases as cases
import pandas as pd
import pytest
import torch
from torch import nn, optim
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset, TensorDataset

import backflow
from backflow.report.analysis import WitnessAnalysis
from backflow.report.sections.curves import build_training
from backflow.store.shards import CURVES, DIAGNOSTICS, SHARDS

INPUTS, LABELS = cases.make_batch(torch.Generator().manual_seed(0), size=32)
DATASET = TensorDataset(INPUTS, LABELS)
NOISE = 0.0


def add_noise(x, scale):
    return x + scale * torch.randn_like(x)


class NoisyDataset(Dataset):
    def __init__(self, scale, seed):
        self.scale, self.seed, self.generator, self.cache = scale, seed, torch.Generator().manual_seed(seed), {}

    def __len__(self):
        return len(INPUTS)

    def __getitem__(self, index):
        self.cache[len(self.cache)] = index
        return INPUTS[index] + self.scale * torch.randn((), generator=self.generator), LABELS[index]


class Classifier(nn.Module):
    def __init__(self, seed, smoothing):
        super().__init__()
        self.network, self.smoothing, self.best_accuracy = cases.make_network(seed=seed), smoothing, seed / 7

    def forward(self, x):
        return self.network(x)

    def compute_loss(self, batch):
        return functional.cross_entropy(self(batch[0]), batch[1], label_smoothing=self.smoothing)


class TrainingLoop:
    """Holds values that differ between runs beside the one that defines the update."""

    def __init__(self, model, seed, smoothing):
        self.model, self.optimizer = model, cases.make_momentum_sgd(model)
        self.arguments = argparse.Namespace(run=seed, smoothing=smoothing, out=f"run-{seed}")
        self.start_time, self.losses, self.total = time.time(), [seed], {"loss": seed / 3}
        self.average = optim.swa_utils.AveragedModel(model)

    def step(self, batch):
        loss = functional.cross_entropy(self.model(batch[0]), batch[1], label_smoothing=self.arguments.smoothing)
        loss.backward()
        self.optimizer.step()
        self.losses.append(loss.item())
        self.total["loss"] += loss.item()
        self.average.update_parameters(self.model)


def make_draw(transform, dataset=DATASET):
    return {"draw": backflow.draw_from(dataset, a_prime=transform, batch_size=4, k=1)}


def use_global(model, seed, value):
    globals()["NOISE"] = value
    return make_draw(lambda x: add_noise(x, NOISE))


def use_loader(model, seed, value):
    def iterate_batches(loader):
        for _ in itertools.count():
            yield from loader

    batches = iterate_batches(DataLoader(NoisyDataset(value, seed), 4, shuffle=True))
    return {"draw": lambda generator: ([next(batches)], [next(batches)], [next(batches)])}


def use_training_loop(model, seed, value):
    loop = TrainingLoop(model, seed, value)
    return {"optimizer": loop.optimizer, "step": loop.step}


def use_scheduler(model, seed, value):
    optimizer = cases.make_momentum_sgd(model)
    return {"optimizer": optimizer, "scheduler": optim.lr_scheduler.ExponentialLR(optimizer, value)}


def use_criterion(model, seed, value):
    criterion = nn.CrossEntropyLoss(torch.tensor([1, 1, value], dtype=torch.float64))
    return {"loss": lambda model, batch: criterion(model(batch[0]), batch[1])}


def use_model_criterion(model, seed, value):
    model[2].criterion = nn.CrossEntropyLoss(torch.tensor([1, 1, value], dtype=torch.float64))
    return {"loss": lambda model, batch: model[2].criterion(model(batch[0]), batch[1])}


def use_prodigy(model, seed, value):
    optimizer = pytest.importorskip("prodigyopt").Prodigy([{"params": list(model.parameters()), "d_coef": value}])
    cases.train_model(model, [optimizer], [(INPUTS, LABELS)] * 5)
    return {"optimizer": optimizer}


def use_dropout(model, seed, value):
    model[3].p = value
    return {}


def make_two_groups(model, **options):
    weights = list(model.parameters())
    return {"optimizer": optim.SGD([{"params": weights[:2]}, {"params": weights[2:], **options}], 0.05, 0.9)}


# Each maps a model, the run's seed and a value, which is 0.25 or 0.5, to arguments of `measure`.
EXPERIMENTS = {
    "group's rate": lambda model, seed, value: make_two_groups(model, lr=value),
    "tensor rate": lambda model, seed, value: make_two_groups(model, lr=torch.tensor(value)),
    "group's momentum": lambda model, seed, value: make_two_groups(model, momentum=value),
    "state in groups": use_prodigy,
    "scheduler": use_scheduler,
    "dropout": use_dropout,
    "probe": lambda model, seed, value: {"probe": cases.make_probe() + value},
    "closure": lambda model, seed, value: make_draw(lambda x: add_noise(x, value)),
    "constant": lambda model, seed, value: make_draw((lambda x: x * 2) if value == 0.5 else (lambda x: x * 3)),
    "partial": lambda model, seed, value: make_draw(functools.partial(add_noise, scale=value)),
    "global": use_global,
    "data": lambda model, seed, value: make_draw(torch.sin, TensorDataset(INPUTS * value, LABELS)),
    "data frame": lambda model, seed, value: make_draw(
        lambda x, frame=pd.DataFrame({"scale": [value]}): x * frame["scale"].iloc[0]  # noqa: B008
    ),
    "data set attribute": lambda model, seed, value: make_draw(None, NoisyDataset(value, seed)),
    "loader in a generator": use_loader,
    "criterion": use_criterion,
    "criterion in the model": use_model_criterion,
    "model's loss": lambda model, seed, value: {
        "model": Classifier(seed, value),
        "loss": lambda model, batch: model.compute_loss(batch),
    },
    "step": use_training_loop,
    "predict": lambda model, seed, value: {"predict": lambda model, x, scale=value: model(x) * scale},
    "break": lambda model, seed, value: {
        "breaks": {"scale": lambda own, other, fresh: {key: x * value for key, x in own.items()}}
    },
}


def measure_run(experiment, seed, value=0.25):
    model = cases.make_network(seed=seed)
    options = {"model": model, "draw": cases.make_draw(k=1), "probe": cases.make_probe(), "breaks": "none"}
    options |= {"repeats": 2, "metrics": "tv", "seed": seed} | experiment(model, seed, value)
    return backflow.measure(**{"optimizer": cases.make_momentum_sgd(options["model"])} | options)


def list_pooled_runs(out):
    return sorted(backflow.load(out).groupby("group")["run"].agg(lambda runs: "".join(sorted(set(runs)))))


@pytest.mark.filterwarnings("error:This result is not pooled")
@pytest.mark.parametrize("name", EXPERIMENTS)
def test_seeds_are_pooled_and_experiments_are_not(tmp_path, name):
    for run in range(2):
        measure_run(EXPERIMENTS[name], run).save(tmp_path, run=run)
    with pytest.warns(UserWarning, match="not pooled"):
        measure_run(EXPERIMENTS[name], 2, 0.5).save(tmp_path, run=2)
    assert list_pooled_runs(tmp_path) == ["01", "2"]


def use_metric(model, seed, value):
    return {"metrics": {"gap": lambda p, q: (p - q).abs().pow(value).sum(-1)}}


def test_another_metric_under_the_same_name_is_refused(tmp_path):
    for run in range(2):
        measure_run(use_metric, run).save(tmp_path, run=run)
    with pytest.raises(backflow.BackflowError, match="different metric"):
        measure_run(use_metric, 2, 0.5).save(tmp_path, run=2)
    assert list_pooled_runs(tmp_path) == ["01"]


@pytest.mark.parametrize("experiment", [EXPERIMENTS["probe"], EXPERIMENTS["break"], use_metric])
@pytest.mark.parametrize("is_first_declared", [False, True])
def test_declared_replicates_are_pooled(tmp_path, experiment, is_first_declared):
    measure_run(experiment, 0).save(tmp_path, run=0, replicate=is_first_declared)
    measure_run(experiment, 1, 0.5).save(tmp_path, run=1, replicate=True)
    assert list_pooled_runs(tmp_path) == ["01"]


def test_result_that_another_variant_holds_is_not_saved_again(tmp_path):
    result = measure_run(EXPERIMENTS["probe"], 0)
    assert result.save(tmp_path, replicate=True) == result.save(tmp_path) == list((tmp_path / "shards").iterdir())


def test_warning_names_the_difference_and_result_can_be_pickled(tmp_path):
    measure_run(EXPERIMENTS["group's rate"], 0).save(tmp_path, run=0)
    result = pickle.loads(pickle.dumps(measure_run(EXPERIMENTS["group's rate"], 1, 0.5)))
    with pytest.warns(UserWarning, match=r"in at_step\.group\.1\.lr\. If") as warnings:
        result.save(tmp_path, run=1)
    assert warnings[0].filename == __file__


def analyse_directory(out, compare=None):
    return WitnessAnalysis(
        SHARDS.read_all(out), DIAGNOSTICS.make_empty_frame(), CURVES.make_empty_frame(), 0.01, compare
    )


def test_comparison_pairs_results_that_differ_in_the_learning_rate(tmp_path):
    def use_rate(model, seed, value):
        return {"optimizer": optim.SGD(model.parameters(), value, 0.9)}

    results = [measure_run(use_rate, 0, value) for value in (0.25, 0.5)]
    for result in results:
        result.save(tmp_path)
    difference = analyse_directory(tmp_path, "optimizer.lr").comparison["mean"].item()
    assert abs(difference) == pytest.approx(abs((results[0].rows["delta"] - results[1].rows["delta"]).mean()))


@pytest.mark.filterwarnings("ignore:This result is not pooled")
def test_training_figure_has_one_series_per_experiment_under_a_manual_schedule(tmp_path):
    for (run, smoothing), step in itertools.product(enumerate([0.25, 0.25, 0.5]), (1, 2)):

        def experiment(model, seed, value, step=step):
            options = use_training_loop(model, seed, value)
            options["optimizer"].param_groups[0]["lr"] /= step
            return options

        measure_run(experiment, run, smoothing).save(tmp_path, run=run, step=step)
    (groups,) = build_training(analyse_directory(tmp_path)).figures[0].draw.args
    assert sorted(groups.groupby("series")["seeds"].agg(list)) == [[1, 1], [2, 2]]
