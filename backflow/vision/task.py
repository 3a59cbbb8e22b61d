"""The running half of the image classification task: see `jobs.task.Task`."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor, nn

from backflow.config.schema import Config
from backflow.engine.probe import Probe
from backflow.store.dataset_cache import DataInfo, read_images
from backflow.vision.decoding import IMAGE_SIZE
from backflow.vision.quality import evaluate_model
from backflow.vision.sampler import ImageBatch, ImageDataset, PhaseSampler
from backflow.vision.training import Pretrainer


def predict_logits(model: nn.Module, images: Tensor) -> Tensor:
    return model(images)


class VisionTask:
    def __init__(self, config: Config, data: DataInfo, out: Path, device: torch.device) -> None:
        self.config, self.data, self.out, self.device = config, data, out, device
        self.dtype: torch.dtype = getattr(torch, config.dtype)
        self.memory_format = torch.channels_last if config.channels_last else torch.contiguous_format

    @cached_property
    def images(self) -> ImageDataset:
        arrays = read_images(self.out, self.data)
        return ImageDataset(arrays, self.device, self.config.channels_last, self.config.normalise)

    def build_model(self, dtype: torch.dtype) -> nn.Module:
        model = self.config.model.resolve()(self.data.classes).to(self.device, dtype)
        for parameter in model.parameters():
            if parameter.ndim == 4:
                parameter.data = parameter.data.contiguous(memory_format=self.memory_format)
        return model

    def check_model(self, model: nn.Module) -> Tensor:
        logits = model(torch.ones(2, 3, IMAGE_SIZE, IMAGE_SIZE))
        if logits.shape != (expected := (2, self.data.classes)):
            raise ValueError(f"expected logits of shape {expected} for 2 images, got {tuple(logits.shape)}")
        return logits

    @staticmethod
    def compute_loss(model: nn.Module, batch: ImageBatch) -> Tensor:
        return nn.functional.cross_entropy(model(batch[0]), batch[1])

    def build_sampler(self, k: int) -> PhaseSampler:
        regime = self.config.regime.model_copy(update={"k": k})
        return PhaseSampler(self.images, regime, self.config.augment, self.config.batch_size, self.dtype)

    def build_probe(self, size: int, part: int | None = None) -> Probe:
        inputs, chunk_size = self.images.get_probe(size, self.dtype), 250 if self.device.type == "cpu" else 2000

        def sample_subset(generator: torch.Generator) -> Sequence[Tensor]:
            rows = self.images.to_device(torch.randperm(len(inputs), generator=generator)[:part])
            subset = inputs[rows].contiguous(memory_format=self.memory_format)
            return subset.tensor_split(max(1, round(len(subset) / chunk_size)))

        return Probe(inputs.split(chunk_size), predict_logits, sample_subset if part else None)

    def build_pretrainer(self, model: nn.Module, seed: int) -> Pretrainer:
        return Pretrainer(model, self.images, self.config.stage, seed)

    def build_pretrain_step(self, model: nn.Module) -> tuple[Callable[[], object], int]:
        pretrainer = self.build_pretrainer(model.train(), seed=0)
        rows = torch.arange(pretrainer.batch_size)
        return lambda: pretrainer.run_step(self.images.sample_batch(rows, torch.Generator()), lr=0), len(rows)

    def evaluate_model(self, model: nn.Module) -> tuple[float, str]:
        return evaluate_model(model, self.images, self.config.stage.trains_weights)
