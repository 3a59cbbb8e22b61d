"""Training a base model (paper §4)."""

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext

import torch
from torch import Tensor, nn
from torch.nn import functional

from backflow.engine.graphs import CaptureError, GraphCache
from backflow.engine.state_guard import protect_state
from backflow.errors import BackflowError
from backflow.protocol.rng import derive_seed, make_generator, seed_global_rngs
from backflow.protocol.state import hash_tensors
from backflow.vision.sampler import ImageBatch, ImageDataset
from backflow.vision.settings import Stage

VERIFIED_STEPS = 4


class DivergenceError(BackflowError):
    pass


class Pretrainer:
    """SGD with a cosine schedule and weak augmentation. Draws are keyed by seed and epoch."""

    def __init__(self, model: nn.Module, images: ImageDataset, stage: Stage, seed: int) -> None:
        self.model, self.images, self.stage, self.seed = model, images, stage, seed
        self.batch_size = min(stage.batch_size, len(images.labels))
        self.steps_per_epoch = len(images.labels) // self.batch_size
        self.optimizer = torch.optim.SGD(
            model.parameters(), stage.lr, stage.momentum, weight_decay=stage.weight_decay, fused=True
        )
        self._graphs: GraphCache | None = None

    @contextmanager
    def capture_steps(self) -> Iterator[None]:
        """Inside the block, steps run as a graph."""
        self._use_tensor_rate()
        with closing(GraphCache(self.model, [self.optimizer])) as self._graphs, self._graphs.activate():
            try:
                yield
            finally:
                self._graphs = None

    def _use_tensor_rate(self) -> None:
        """A graph would freeze a Python float, and the schedule changes the rate at every step."""
        if self.images.train_x.is_cuda:
            self.optimizer.param_groups[0]["lr"] = torch.zeros((), device=self.images.train_x.device)

    def verify_capture(self) -> None:
        """Raise `CaptureError` unless captured steps give the weights of eager ones. Leaves the state unchanged."""
        hashes = set()
        for context in (nullcontext(), self.capture_steps()):
            with protect_state({"model": self.model}, {"optimizer": self.optimizer}, {}, follows_globals=False):
                self.model.train()
                self._use_tensor_rate()
                with context:
                    batches = itertools.chain.from_iterable(map(self._iterate_batches, itertools.count()))
                    for index, batch in enumerate(itertools.islice(batches, VERIFIED_STEPS)):
                        self.run_step(batch, self.stage.lr / (1 + index))
                hashes.add(hash_tensors(self.model.state_dict().values()))
        if len(hashes) > 1:
            raise CaptureError(f"{VERIFIED_STEPS} captured steps and the same eager steps give different weights")

    def state_dict(self) -> dict[str, Tensor]:
        """The weights and momentum buffers from which the next epoch resumes."""
        state = self.optimizer.state
        buffers = {name: state.get(weight, {}).get("momentum_buffer") for name, weight in self.model.named_parameters()}
        return self.model.state_dict() | {f"momentum/{name}": x for name, x in buffers.items() if x is not None}

    def load_state_dict(self, tensors: dict[str, Tensor]) -> None:
        for name, weight in self.model.named_parameters():
            if (momentum := tensors.pop(f"momentum/{name}", None)) is not None:
                self.optimizer.state[weight]["momentum_buffer"] = torch.empty_like(weight).copy_(momentum)
        self.model.load_state_dict(tensors)

    def _iterate_batches(self, epoch: int, on_step: Callable[[], None] = lambda: None) -> Iterator[ImageBatch]:
        generator = make_generator(self.seed, "base", epoch)
        order = torch.randperm(len(self.images.labels), generator=generator)
        seed_global_rngs(derive_seed(self.seed, "base", epoch, "masks"))
        for rows in order.split(self.batch_size)[: self.steps_per_epoch]:
            yield self.images.sample_batch(rows, generator)
            on_step()

    def calibrate_batchnorm(self, on_step: Callable[[], None]) -> None:
        """One pass that sets BatchNorm's statistics, if the model has any, and no weight."""
        torch.optim.swa_utils.update_bn(self._iterate_batches(0, on_step), self.model)

    def run_epoch(self, epoch: int, on_step: Callable[[], None]) -> None:
        self.model.train()
        for step, batch in enumerate(self._iterate_batches(epoch, on_step), epoch * self.steps_per_epoch):
            position = step if self.stage.schedule == "step" else epoch * self.steps_per_epoch
            progress = position / (self.stage.epochs * self.steps_per_epoch)
            loss = self.run_step(batch, self.stage.lr * (1 + math.cos(math.pi * progress)) / 2)
            if step % 16 == 0:  # reading the loss synchronises with the GPU
                self._check_finite([loss], epoch)
        self._check_finite(list(self.model.state_dict().values()), epoch)

    def run_step(self, batch: ImageBatch, lr: float) -> Tensor:
        """Return the loss."""
        (group,) = self.optimizer.param_groups
        group["lr"] = group["lr"].fill_(lr) if isinstance(group["lr"], Tensor) else lr
        if self._graphs:
            return self._graphs.call_function(self._update_weights, *batch)
        return self._update_weights(*batch)

    def _update_weights(self, images: Tensor, labels: Tensor) -> Tensor:
        loss = functional.cross_entropy(self.model(images), labels)
        loss.backward()
        if self.stage.clip is not None:
            nn.utils.clip_grad_norm_(self.model.parameters(), self.stage.clip, foreach=True)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()

    def _check_finite(self, tensors: list[Tensor], epoch: int) -> None:
        if not all(tensor.isfinite().all() for tensor in tensors):
            raise DivergenceError(
                f"Base training diverged in epoch {epoch + 1} of seed {self.seed}: its values are no longer finite. "
                f"Lower stage.lr, which is {self.stage.lr:g}."
            )
