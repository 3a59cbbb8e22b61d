"""The typed config of a back-flow job, and the keys that identify a group. Imports no torch."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from backflow.config.targets import BreakTarget, Target
from backflow.errors import BackflowError
from backflow.protocol.stopping import Stopping
from backflow.settings import Settings
from backflow.vision.settings import Augment, Regime, Stage

FIRST_PILOT_SEED = 1_000_000
# The largest value of each key in a command; for `seeds`, the largest length.
LIMITS = {
    **dict.fromkeys(("regime.k", "seeds", "pilot.seeds"), 10_000),
    **dict.fromkeys(("horizon", "lag", "repeats", "pilot.repeats"), 100_000),
    "warmup": 1_000_000,
    "threads": 1024,
}


def check_unique(values: list[Any]) -> list[Any]:
    if len(set(values)) < len(values):
        raise ValueError("each value may appear only once")
    return values


def _check_is_list(seeds: Any) -> Any:
    if not isinstance(seeds, list):
        raise ValueError("expected a list of seeds, as in 'seeds=[0,1,2]'")
    return seeds


Seed = Annotated[int, Field(ge=0, lt=2**63)]
Seeds = Annotated[list[Seed], Field(min_length=1), BeforeValidator(_check_is_list), AfterValidator(check_unique)]


class CommonConfig(Settings):
    """The keys of conf/common.yaml. None of them changes a job's work."""

    out: str
    device: str = Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")
    workers: int = Field(ge=1)
    threads: int | None = Field(ge=1)
    dry_run: bool
    aggregate: bool

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        """Validate a command's config. LIMITS are not field constraints, so that a stored job above one still loads."""
        for key, value in flatten_dict(values).items():
            count = len(value) if isinstance(value, list) else value
            if key in LIMITS and isinstance(count, int) and count > LIMITS[key]:
                actual = f"{key} has {count} values" if isinstance(value, list) else f"{key}={count}"
                raise BackflowError(f"{actual}: the limit is {LIMITS[key]}.")
        return super().from_dict(values)


class Dataset(Settings):
    task: str = "vision"  # a key of `jobs.task.TASK_SPECS`
    path: str | None = None
    classes: int | None = Field(None, ge=2)


class ProbeSettings(Settings):
    size: int = Field(ge=1)
    part: int | None = Field(None, ge=1)


class Pilot(Settings):
    seeds: int = Field(default=5, ge=2)
    repeats: int = Field(default=4, ge=2)


class Config(CommonConfig):
    dataset: Dataset
    model: Target
    regime: Regime
    breaks: dict[str, BreakTarget] = Field(min_length=1)
    stage: Stage
    metrics: dict[str, Target] = Field(min_length=1)
    optimizer: Target
    data_root: str | None
    seeds: Seeds
    repeats: int = Field(ge=1)
    batch_size: int = Field(ge=1)
    probe: ProbeSettings
    diagnostics: bool
    warmup: int = Field(ge=0)
    horizon: int = Field(ge=0)
    lag: int = Field(ge=1)
    stopping: Stopping
    precision: float | None = Field(None, gt=0)
    pilot: Pilot = Pilot()
    augment: Augment
    normalise: bool = True
    shared_dropout: bool = True
    clip: float | None = Field(gt=0)
    batchnorm: Literal["running", "batch"]
    dtype: Literal["float32", "float64"]
    amp: bool
    tf32: bool
    deterministic: bool
    channels_last: bool
    tuned: bool
    engine: Literal["auto", "eager", "static"] = "auto"
    replicas: int | None = Field(None, ge=1, le=16)
    save_every: float = Field(ge=0, le=60)

    @model_validator(mode="before")
    @classmethod
    def _check_package_headers(cls, values: Any) -> Any:
        for group in ("break", "metric"):
            if isinstance(values, dict) and group in values:
                raise ValueError(f"{group}: start each of its files with the line `# @package {group}s.<its name>`")
        return values

    @model_validator(mode="after")
    def _check_combinations(self) -> "Config":
        if self.amp and self.dtype != "float32":
            raise ValueError(f"amp=true requires dtype=float32, got dtype={self.dtype}")
        if self.precision and (len(self.seeds) < 3 or max(self.seeds) >= FIRST_PILOT_SEED):
            raise ValueError(f"precision requires at least 3 seeds, each below {FIRST_PILOT_SEED}, got {self.seeds}")
        return self


# The keys that change a group's numbers in any task. A task's `group_keys` combines them with its own.
PRETRAIN_KEYS = ("stage.epochs", "stage.batch_size", "stage.lr", "stage.momentum", "stage.weight_decay", "tf32")
REGIME_KEYS = ("regime.k", "regime.lr", "regime.momentum", "regime.overlap")
STEP_KEYS = ("batch_size", "probe.size", "clip", "batchnorm", "dtype", "amp", "warmup")
# A key is in an id only if it differs from this value, which preserves the ids from before the key existed.
LEGACY_DEFAULTS: dict[str, Any] = {
    "probe.part": None,
    "dataset.task": "vision",
    "stage.clip": None,
    "stage.schedule": "step",
    "shared_dropout": True,
}
# The same for a built-in model's arguments, by `_target_`, because a user's model may have an argument of that name.
LEGACY_MODEL_ARGUMENTS = {"backflow.vision.backbones.vit_b16": {"model.random_head": False}}


def flatten_dict(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return nested values under dotted keys.

    >>> flatten_dict({"regime": {"k": 3}, "amp": False})
    {'regime.k': 3, 'amp': False}
    """
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= flatten_dict(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat
