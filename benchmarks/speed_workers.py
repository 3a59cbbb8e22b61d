"""The two implementations that the speed benchmarks compare, and a process that isolates the settings of each."""

import copy
import io
import itertools
import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

import torch
from torch.nn import functional

from backflow.config.composition import Composer
from backflow.engine.diagnostics import MAX_DEPTH, run_diagnostics
from backflow.jobs.job import RunContext
from backflow.jobs.planning import plan_witness_jobs
from backflow.jobs.pretrain_runner import load_base
from backflow.jobs.runtime import Runtime
from backflow.protocol.engine import Reading, RepeatRequest
from backflow.protocol.horizon import Horizon
from backflow.protocol.rng import derive_seed, make_generator
from backflow.run import PATH_KEYS, main
from backflow.store.dataset_cache import read_images
from backflow.vision.sampler import ImageDataset, PhaseSampler
from backflow.vision.training import Pretrainer
from benchmarks import reference

BREAKS = ("none", "reset")


def plan_job(arguments):
    composer = Composer("backflow.run", "config", PATH_KEYS, "", [*arguments, f"break=[{','.join(BREAKS)}]"])
    return plan_witness_jobs(composer, composer.expand_sweep())[0]


def override_config(job, **changes):
    """The job with other settings but the same ids, and therefore the same base checkpoints."""
    return job.model_copy(update={"common": job.common.model_copy(update=changes)})


class BackflowWorker:
    """The code of a job, starting from its base checkpoint."""

    def __init__(self, job, device, seed=0):
        self.job, self.runtime = job, Runtime(job, RunContext(device, torch.get_num_threads()))
        base = load_base(job.get_pretrain_job(seed), self.runtime)
        self.stack = ExitStack()
        self.engine = self.stack.enter_context(self.runtime.open_engine(base.model, base.optimizers, seed))

    def close(self):
        self.stack.close()

    @contextmanager
    def _activate_witness(self, **changes):
        with self.engine.activate_witness() as witness:
            yield replace(witness, **changes)

    def _run_once(self, **changes):
        with self._activate_witness(**changes) as witness:
            witness.read_distances(witness.run_repeat(0, BREAKS, True, lambda _: True))

    def warm_up(self):
        self._run_once(draw=self.runtime.task.build_sampler(1), probe=self.runtime.task.build_probe(250))

    def run_repeats(self, *repeats):
        """TV's D2 under each break in the last of `repeats`."""
        *_, distances = self.engine.measure_repeats(RepeatRequest(repeat, BREAKS) for repeat in repeats)
        return [distances[Reading(name, "d2")]["tv"] for name in BREAKS]

    def run_diagnostics(self, _):
        with self._activate_witness(draw=self.runtime.task.build_sampler(MAX_DEPTH)) as witness:
            run_diagnostics(witness, self.job.common.regime.k, BREAKS, on_progress=lambda: None)

    def run_curves(self, steps):
        self._run_once(horizon=Horizon(steps))

    def start_pretraining(self):
        self.pretrainer = Pretrainer(
            self.runtime.build_model(0).train(), self.runtime.task.images, self.job.common.stage, 0
        )

    def run_pretraining_steps(self, count):
        for rows in torch.arange(128 * count).split(128):
            self.pretrainer.run_step(self.runtime.task.images.sample_batch(rows, make_generator(0)), lr=0.01)


class ReferenceWorker:
    """The plain loop with PyTorch's default settings, channels-last, on backflow's batched augmentation."""

    def __init__(self, job, device):
        self.config = config = job.common
        self.images = ImageDataset(read_images(job.out, job.data), torch.device(device), channels_last=True)
        self.model = config.model.resolve()(job.data.classes).to(device, memory_format=torch.channels_last)
        weights = job.get_pretrain_job(0).checkpoint.read()[0]
        self.model.load_state_dict({name: torch.from_numpy(value) for name, value in weights.items()})
        self.probe = self.images.get_probe(config.probe.size, torch.float32).split(250 if device == "cpu" else 2000)

    def _build_optimizers(self, model, regime):
        return [torch.optim.SGD(model.parameters(), regime.lr, regime.momentum, weight_decay=1e-4)]

    def _build_sampler(self, regime):
        return PhaseSampler(self.images, regime, self.config.augment, self.config.batch_size, torch.float32)

    def _run_break(self, regime, repeat, break_name, probe):
        seeds = [[derive_seed(0, repeat, phase, step) for step in range(regime.k)] for phase in "ab"]
        phases = self._build_sampler(regime)(make_generator(0, repeat, "draw"))
        build_optimizers = partial(self._build_optimizers, regime=regime)
        return reference.run_break(self.model, build_optimizers, phases, probe, break_name, seeds=seeds)["tv"][1]

    def warm_up(self):
        self._run_break(self.config.regime.model_copy(update={"k": 1}), 0, "none", self.probe[:1])

    def run_repeats(self, *repeats):
        results = [self._run_break(self.config.regime, index, name, self.probe) for index in repeats for name in BREAKS]
        return results[-len(BREAKS) :]

    def set_regime(self, regime):
        self.config = self.config.model_copy(update={"regime": regime})

    def _train_copy(self, branch, batches, break_name="none"):
        """A copy of a model and its optimizers after training on `batches`."""
        model, optimizers = copy.deepcopy(branch or (self.model, None))
        if break_name == "reset" or not optimizers:
            optimizers = self._build_optimizers(model, self.config.regime)
        reference.train_model(model, optimizers, batches, range(len(batches)), reference.cross_entropy, 1.0, "running")
        return model, optimizers

    def _compute_distances(self, pair):
        return reference.compute_distances(*(reference.predict_proba(model, self.probe) for model, _ in pair))

    def run_diagnostics(self, _):
        """The training and predictions that the diagnostics need, without their arithmetic."""
        a, _, b = self._build_sampler(self.config.regime.model_copy(update={"k": MAX_DEPTH}))(make_generator(0))
        for break_name, k in itertools.product(BREAKS, range(1, MAX_DEPTH + 1)):
            self._compute_distances(
                [self._train_copy(self._train_copy(None, x[:k]), y[:k], break_name) for x, y in ((a, b), (b, a))]
            )
        self.run_repeats(0)

    def run_curves(self, steps):
        draw, horizon = self._build_sampler(self.config.regime), Horizon(steps)
        a, a_prime, b = draw(make_generator(0))
        fresh = [draw.sample_batch(make_generator(t)) for t in range(horizon.length)]
        for break_name in BREAKS:
            pair = [self._train_copy(None, first) for first in (a, a_prime)]
            self._compute_distances(pair)
            pair = [self._train_copy(branch, b, break_name) for branch in pair]
            for last, h in itertools.pairwise([0, *horizon.grid]):
                pair = [self._train_copy(branch, fresh[last:h]) for branch in pair]
                self._compute_distances(pair)
                if break_name == "none":
                    mixed = copy.deepcopy(pair)
                    reference.mix_states(mixed[0][1][0], mixed[1][1][0], "mean")
                    for fork in (pair, mixed):
                        self._compute_distances(
                            [self._train_copy(branch, fresh[h : h + horizon.lag]) for branch in fork]
                        )

    def start_pretraining(self):
        self.optimizer = torch.optim.SGD(self.model.train().parameters(), 0.01, 0.9, weight_decay=5e-4)

    def run_pretraining_steps(self, count):
        for rows in torch.arange(128 * count).split(128):
            x, y = self.images.sample_batch(rows, make_generator(0))
            self.optimizer.zero_grad()
            functional.cross_entropy(self.model(x), y).backward()
            self.optimizer.step()


class CommandWorker:
    """`python -m backflow.run`, excluding start-up."""

    def __init__(self, *_):
        sys.stdout = io.StringIO()

    def run(self, arguments):
        assert main(arguments) == 0

    def plan(self, arguments):
        plan_job(arguments)


_worker = None


def _create_worker(worker_class, job, device):
    global _worker
    _worker = worker_class(job, device)


def _time_method(method, *arguments):
    started = time.perf_counter()
    result = getattr(_worker, method)(*arguments)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - started, result


def _get_peak_gb():
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated() / 1e9
    # Not ru_maxrss, which a new process inherits from its parent.
    with open("/proc/self/status") as status:  # noqa: PTH123
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) * 1024 / 1e9


class WorkerProcess(ProcessPoolExecutor):
    def __init__(self, worker_class, job=None, device="cpu"):
        super().__init__(1, multiprocessing.get_context("spawn"), _create_worker, (worker_class, job, device))

    def time_method(self, method, *arguments):
        """The seconds that the worker's method takes, and its result."""
        return self.submit(_time_method, method, *arguments).result()

    def get_peak_gb(self):
        return self.submit(_get_peak_gb).result()
