"""The interface to a type of data and model: `TaskSpec` for planning, `Task` for running. Imports no torch."""

from collections.abc import Callable, Mapping, Sequence
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Protocol

from backflow.config.schema import Config
from backflow.errors import BackflowError
from backflow.store.dataset_cache import DataInfo

if TYPE_CHECKING:
    import torch

TASK_SPECS = {"vision": "backflow.vision.task_spec:VisionTaskSpec"}  # by the value of `dataset.task`


class TaskSpec(Protocol):
    task_class: str  # the dotted name of the `Task`, which is called with (config, data, out, device)
    group_keys: Sequence[str]  # the config keys in every group id, in the order in which labels list them
    legacy_defaults: Mapping[str, Any]  # keys that are in an id only if they differ from these values

    def prepare_data(self, name: str, config: Config) -> DataInfo:
        """Cache the dataset `name` in `config.out`, so that jobs need neither the network nor the original files."""


class Task(Protocol):
    """Its constructor must not read the data, because preflight uses only `build_model` and `check_model`."""

    def build_model(self, dtype: "torch.dtype") -> "torch.nn.Module":
        """Return a new model on the task's device, initialised from the global generators."""

    def check_model(self, model: "torch.nn.Module") -> "torch.Tensor":
        """Return the logits of a small synthetic batch. Raise if their shape is wrong."""

    def compute_loss(self, model: "torch.nn.Module", batch: Any) -> "torch.Tensor": ...

    def build_sampler(self, k: int) -> Any:
        """Return a callable from a generator to k batches each of A, A′ and B. Its `sample_batch` draws one batch."""

    def build_probe(self, size: int, part: int | None = None) -> Any:
        """Return a `Probe` of `size` held-out examples, of which each repeat samples `part` if that is set."""

    def build_pretrainer(self, model: "torch.nn.Module", seed: int) -> Any:
        """Return a trainer with the public methods of `vision.training.Pretrainer`. Divergence is a `BackflowError`."""

    def build_pretrain_step(self, model: "torch.nn.Module") -> tuple[Callable[[], object], int]:
        """Return a function that runs one step of base training, for timing, and that step's batch size."""

    def evaluate_model(self, model: "torch.nn.Module") -> tuple[float, str]:
        """Return the held-out accuracy and the quality: `ok`, `underfit`, `chance` or `degenerate`."""


def get_task_spec(config: Config) -> TaskSpec:
    if config.dataset.task not in TASK_SPECS:
        raise BackflowError(f"dataset.task={config.dataset.task} is unknown. Choose from {', '.join(TASK_SPECS)}.")
    return resolve_name(TASK_SPECS[config.dataset.task])()
