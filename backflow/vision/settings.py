"""The typed settings of regimes, augmentation and base training. Imports no torch."""

from typing import Literal

from pydantic import Field

from backflow.settings import Settings

Augmentation = Literal["none", "weak", "color", "blur"]


class Regime(Settings):
    k: int = Field(ge=1)
    lr: float = Field(gt=0)
    momentum: float = Field(ge=0, lt=1)
    overlap: float = Field(ge=0, le=1)
    same_classes: bool
    aug_a: Augmentation
    aug_a_prime: Augmentation
    aug_b: Augmentation


class Augment(Settings):
    per_example: bool
    per_step: bool
    shared_crop: bool
    shared_look: bool = False


class Stage(Settings):
    epochs: int = Field(ge=0)
    batch_size: int = Field(128, ge=2)
    lr: float = Field(0.1, gt=0)
    momentum: float = Field(0.9, ge=0, lt=1)
    weight_decay: float = Field(5e-4, ge=0)
    clip: float | None = Field(None, gt=0)  # None also for a job record from before this key existed
    schedule: Literal["step", "epoch"] = "step"
    checkpoint: str | None = None

    @property
    def trains_weights(self) -> bool:
        return self.epochs > 0 and not self.checkpoint
