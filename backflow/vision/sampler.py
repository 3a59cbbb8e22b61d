"""A decoded data set on the device, as a source of augmented batches and of the probe."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from backflow.protocol.lazy_sequence import LazySequence
from backflow.protocol.rng import make_generator
from backflow.protocol.sampling import sample_rows
from backflow.vision.augment import PHOTOMETRIC_TRANSFORMS, Crop, Photometry, augment_batch, to_unit_range
from backflow.vision.settings import Augment, Regime

ImageBatch = tuple[Tensor, Tensor]
Phase = Sequence[ImageBatch]

CHUNK_STEPS = 8  # that are augmented together and held in memory


class ImageDataset:
    def __init__(
        self, arrays: dict[str, np.ndarray], device: torch.device, channels_last: bool, normalise: bool = True
    ) -> None:
        self.train_x, self.train_y, self.test_x, self.test_y = (
            torch.from_numpy(arrays[name]).to(device) for name in ("train_x", "train_y", "test_x", "test_y")
        )
        self.labels = torch.from_numpy(arrays["train_y"])  # on the CPU, where rows are sampled
        self.classes = int(self.labels.max()) + 1
        self.memory_format = torch.channels_last if channels_last else torch.contiguous_format
        moments = _compute_moments(arrays["train_x"]) if normalise else (torch.zeros(3), torch.ones(3))
        self.mean, self.std = (moment.view(3, 1, 1).to(device) for moment in moments)

    def to_device(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.train_x.device, non_blocking=True)

    def normalise(self, images: Tensor) -> Tensor:
        return images.sub_(self.mean.to(images)).div_(self.std.to(images)).contiguous(memory_format=self.memory_format)

    def build_batches(
        self, rows: Tensor, name: str, crop: Crop, photometry: Photometry | None, dtype: torch.dtype
    ) -> list[ImageBatch]:
        """A batch of `rows` for each step, from one transfer. The parameters have the shape (steps, rows or 1)."""
        draws = self.to_device(torch.stack(torch.broadcast_tensors(rows, *crop, *(photometry or ()))).flatten(1))
        indices, top, left, flip = draws[:4].long().unbind()
        if photometry:
            photometry = Photometry(*draws[4:].to(dtype).view(5, -1, 1, 1, 1).unbind())
        images = augment_batch(name, self.train_x, indices, Crop(top, left, flip.bool()), photometry, dtype)
        return list(zip(self.normalise(images).split(len(rows)), self.train_y[indices].split(len(rows)), strict=True))

    def sample_batch(
        self, rows: Tensor, generator: torch.Generator, name: str = "weak", dtype: torch.dtype = torch.float32
    ) -> ImageBatch:
        """A batch of ordinary training, with draws for each example."""
        crop = Crop.sample(len(rows), [generator])
        # `weak` ignores the draw, but the generator is shared along an epoch, so omitting it would change every base.
        photometry = Photometry.sample(1 if name == "weak" else len(rows), [generator])
        return self.build_batches(rows, name, crop, photometry if name in PHOTOMETRIC_TRANSFORMS else None, dtype)[0]

    def get_held_out(self, rows: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.normalise(to_unit_range(self.test_x[self.to_device(rows)], dtype))

    def get_probe(self, size: int, dtype: torch.dtype) -> Tensor:
        """The first `size` held-out images in an order that is fixed for the data set."""
        return self.get_held_out(self.get_probe_order()[:size], dtype)

    def get_probe_order(self) -> Tensor:
        return torch.randperm(len(self.test_x), generator=make_generator("probe"))


def _compute_moments(pixels: np.ndarray) -> tuple[Tensor, Tensor]:
    """Each channel's mean and standard deviation in [0, 1], from exact counts."""
    counts = torch.zeros(3, 256, dtype=torch.float64)
    for chunk in torch.from_numpy(pixels).split(1024):
        counts += torch.stack([torch.bincount(channel.flatten(), minlength=256) for channel in chunk.unbind(-1)])
    frequencies, levels = counts / counts.sum(1, keepdim=True), torch.arange(256, dtype=torch.float64) / 255
    mean = (frequencies * levels).sum(1)
    std = (frequencies * (levels - mean[:, None]) ** 2).sum(1).sqrt()
    return mean, torch.where(std > 0, std, 1)


@dataclass(frozen=True)
class PhaseSampler:
    """A regime's A, A′ and B on one data set: the witness's `draw`."""

    images: ImageDataset
    regime: Regime
    options: Augment
    batch_size: int
    dtype: torch.dtype

    def __call__(self, generator: torch.Generator) -> tuple[Phase, Phase, Phase]:
        key, regime = generator.initial_seed(), self.regime
        rows_a, rows_b = self.sample_rows(key)
        return (
            self.sample_first(key, rows_a, regime.aug_a, "a"),
            self.sample_first(key, rows_a, regime.aug_a_prime, "a_prime"),
            self.sample_second(key, rows_b, regime.aug_b),
        )

    def sample_rows(self, key: int) -> tuple[Tensor, Tensor]:
        labels = self.images.labels
        matched_labels = labels if self.regime.same_classes else None
        return sample_rows(key, len(labels), self.batch_size, self.regime.overlap, matched_labels)

    def sample_first(self, key: int, rows: Tensor, name: str, phase_key: str) -> Phase:
        """A first phase under the augmentation `name`. `phase_key` keys the draws that it does not share with A."""
        keys = ("a" if shared else phase_key for shared in (self.options.shared_crop, self.options.shared_look))
        return self._sample_phase(key, rows, name, *keys)

    def sample_second(self, key: int, rows: Tensor, name: str) -> Phase:
        return self._sample_phase(key, rows, name, crop_key="b", photometry_key="b")

    def sample_batch(self, generator: torch.Generator, name: str = "weak") -> ImageBatch:
        rows = torch.randperm(len(self.images.labels), generator=generator)[: self.batch_size]
        return self.images.sample_batch(rows, generator, name, self.dtype)

    def _sample_phase(self, key: int, rows: Tensor, name: str, crop_key: str, photometry_key: str) -> Phase:
        count = len(rows) if self.options.per_example else 1
        step_count = self.regime.k if self.options.per_step else 1

        @lru_cache(1)
        def build_chunk(chunk_index: int) -> list[ImageBatch]:
            steps = range(step_count)[chunk_index * CHUNK_STEPS :][:CHUNK_STEPS]
            crop, photometry = Crop.sample(count, [make_generator(key, crop_key, step, "crop") for step in steps]), None
            if name in PHOTOMETRIC_TRANSFORMS:
                photometry = Photometry.sample(count, [make_generator(key, photometry_key, step) for step in steps])
            return self.images.build_batches(rows, name, crop, photometry, self.dtype)

        def get_batch(step: int) -> ImageBatch:
            chunk_index, offset = divmod(step % step_count, CHUNK_STEPS)
            return build_chunk(chunk_index)[offset]

        build_chunk(0)  # a later transfer would wait for the steps that are queued on a GPU
        return LazySequence(range(self.regime.k), get_batch)
