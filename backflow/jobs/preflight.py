"""One small step with a job's model, optimizer, breaks and metrics, so that an error in them stops the sweep early."""

from pathlib import Path

import torch

from backflow.engine.state_guard import preserve_training_state
from backflow.errors import wrap_target_errors
from backflow.jobs.external_checkpoint import load_optimizer_state, load_weights, read_external_checkpoint
from backflow.jobs.pretrain_job import SetupJob
from backflow.jobs.runtime import build_breaks, build_optimizers, build_task


def run_preflight(job: SetupJob) -> None:
    config, task = job.common, build_task(job, torch.device("cpu"))
    targets = {"model": config.model, "optimizer": config.optimizer}
    targets |= {f"breaks.{name}": target for name, target in config.breaks.items()}
    targets |= {f"metrics.{name}": target for name, target in config.metrics.items()}
    for key, target in targets.items():
        with wrap_target_errors(f"{key} failed in preflight"):
            target.check_arguments(key)
    with wrap_target_errors("model failed in preflight"):
        model = task.build_model(torch.float32).eval()
        logits = task.check_model(model)
        logits.sum().backward()
    with wrap_target_errors("optimizer failed in preflight"):
        optimizers = build_optimizers(config, model)
        if config.stage.checkpoint:
            checkpoint = read_external_checkpoint(Path(config.stage.checkpoint))
            load_weights(checkpoint, model)
            load_optimizer_state(checkpoint, optimizers)
        for optimizer in optimizers:
            optimizer.step()
    with preserve_training_state(model, optimizers, lambda _: None, "running") as trainer:
        for name, state_break in build_breaks(config).items():
            with wrap_target_errors(f"break={name} failed in preflight"):
                trainer.advance(trainer.start, [], state_break)
    uniform = torch.zeros(3, logits.shape[-1], dtype=torch.float64).softmax(-1)
    for name, metric in config.metrics.items():
        with wrap_target_errors(f"metric={name} failed in preflight"):
            if (shape := tuple(metric.resolve()(uniform, uniform).shape)) != (3,):
                raise ValueError(f"expected one value per example, shape (3,), got {shape}")
