"""The task-independent state of a running job: its device and engine selection, and builders for its witness."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pkgutil import resolve_name

import torch
from torch import nn
from torch.optim import Optimizer

from backflow.config.schema import Config
from backflow.engine.cpu.dispatch import tune_model
from backflow.engine.device import open_device
from backflow.engine.eager import EagerEngine
from backflow.engine.replay_check import ReplayCheckedEngine
from backflow.engine.selection import EngineSelector
from backflow.engine.state_guard import preserve_training_state
from backflow.engine.trainer import GradientStep
from backflow.engine.witness import Witness, WitnessEngine
from backflow.jobs.job import RunContext, check_unchanged
from backflow.jobs.pretrain_job import SetupJob
from backflow.jobs.task import Task, get_task_spec
from backflow.protocol.breaks import Break
from backflow.protocol.horizon import Horizon
from backflow.protocol.rng import derive_seed, seed_global_rngs

Optimizers = Sequence[Optimizer]


def build_task(job: SetupJob, device: torch.device) -> Task:
    return resolve_name(get_task_spec(job.common).task_class)(job.common, job.data, job.out, device)


def build_optimizers(config: Config, model: nn.Module) -> list[Optimizer]:
    optimizers = config.optimizer.resolve()(model, config.regime.lr, config.regime.momentum)
    return list(optimizers) if isinstance(optimizers, Sequence) else [optimizers]


def build_breaks(config: Config) -> dict[str, Break]:
    return {name: Break(target.resolve(), tuple(target.parts)) for name, target in config.breaks.items()}


class Runtime:
    def __init__(self, job: SetupJob, context: RunContext) -> None:
        self.config = config = job.common
        for key in ("model", "optimizer"):
            check_unchanged(key, job.settings.get(f"{key}.source"), getattr(config, key).hash_source())
        self._has_user_code = any(x.hash_source() for x in (config.model, config.optimizer, *config.breaks.values()))
        self.context, self.dtype = context, getattr(torch, config.dtype)
        self.device = open_device(context.device, context.threads, config.deterministic, config.tf32)
        self.task = build_task(job, self.device)
        self.engines = EngineSelector(config.engine, config.replicas)

    def build_model(self, seed: int, dtype: torch.dtype = torch.float32, torch_layers: bool = False) -> nn.Module:
        """`torch_layers` keeps torch's own layers, which unlike the tuned ones can be differentiated twice."""
        seed_global_rngs(derive_seed(seed, "initialisation"))
        model = self.task.build_model(dtype)
        return tune_model(model) if self.config.tuned and not torch_layers and self.device.type == "cpu" else model

    def build_update(self, model: nn.Module, optimizers: Optimizers | None = None) -> GradientStep:
        optimizers = optimizers or build_optimizers(self.config, model)
        return GradientStep(model, optimizers, self.task.compute_loss, self.config.clip, self.config.amp)

    @contextmanager
    def open_engine(self, model: nn.Module, optimizers: Optimizers, seed: int) -> Iterator[WitnessEngine]:
        with (
            self.open_witness(model, optimizers, seed) as witness,
            self.engines.open_engine(EagerEngine(witness, optimizers), self.build_update) as engine,
        ):
            yield ReplayCheckedEngine(engine, witness) if self._has_user_code else engine

    @contextmanager
    def open_witness(self, model: nn.Module, optimizers: Optimizers, seed: int) -> Iterator[Witness]:
        config, update = self.config, self.build_update(model.train(), optimizers)
        sampler = self.task.build_sampler(config.regime.k)
        probe = self.task.build_probe(config.probe.size, config.probe.part)
        metrics = {name: target.resolve() for name, target in config.metrics.items()}
        breaks, horizon = build_breaks(config), Horizon(config.horizon, config.lag)
        with preserve_training_state(model, optimizers, update, config.batchnorm) as trainer:
            witness = Witness(trainer, trainer.start, sampler, sampler.sample_batch, probe, breaks, metrics, seed)
            witness = replace(witness, horizon=horizon, is_fresh_pure=True, shared_dropout=config.shared_dropout)
            yield witness.warm_up(config.warmup)
