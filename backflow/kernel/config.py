"""The typed form of conf/kernel.yaml. Imports no torch."""

from typing import Literal, Self

from pydantic import Field, model_validator

from backflow.config.schema import CommonConfig, Seeds
from backflow.settings import Settings


class KernelSetting(Settings):
    depth: int = Field(ge=1)
    width: int = Field(ge=1)
    horizon: int = Field(ge=1)
    window: int

    @model_validator(mode="after")
    def _check_window(self) -> Self:
        if self.window < 2:
            raise ValueError(f"setting.window={self.window}: expected at least 2, for two checkpoints after step 0")
        if self.window >= self.horizon:
            raise ValueError(f"setting.window={self.window} must be below setting.horizon={self.horizon}")
        return self


class DataConfig(Settings):
    source: Literal["synthetic", "digits", "npz"]
    inputs: int = Field(default=16, ge=1)
    outputs: int = Field(default=4, ge=1)
    path: str | None = None
    standardise: bool = True

    @model_validator(mode="after")
    def _check_npz_path(self) -> Self:
        if self.source == "npz" and not self.path:
            raise ValueError("data=npz needs data.path=FILE, an .npz with the arrays x and y")
        return self


class KernelConfig(CommonConfig):
    setting: KernelSetting
    data: DataConfig
    seeds: Seeds
    examples: int | None = Field(ge=1)
    lr: float = Field(gt=0)
