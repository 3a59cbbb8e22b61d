"""The planning half of the image classification task: see `jobs.task.TaskSpec`. Imports no torch."""

from functools import cache
from pathlib import Path

from platformdirs import user_cache_path

from backflow.config.schema import PRETRAIN_KEYS, REGIME_KEYS, STEP_KEYS, Config
from backflow.logs import get_logger
from backflow.store.dataset_cache import DataInfo
from backflow.vision.datasets import prepare_dataset

logger = get_logger(__name__)
_REGIME_KEYS = (*REGIME_KEYS, "regime.same_classes", "regime.aug_a", "regime.aug_a_prime", "regime.aug_b")
_AUGMENT_KEYS = ("augment.per_example", "augment.per_step", "augment.shared_crop")


class VisionTaskSpec:
    task_class = "backflow.vision.task:VisionTask"
    group_keys = (*PRETRAIN_KEYS, *_REGIME_KEYS, *_AUGMENT_KEYS, *STEP_KEYS)

    def __init__(self) -> None:
        self.legacy_defaults = {"augment.shared_look": False, "normalise": True}
        self._prepare_dataset = cache(prepare_dataset)  # a sweep lists each dataset's files once

    def prepare_data(self, name: str, config: Config) -> DataInfo:
        path = Path(config.dataset.path) if config.dataset.path else None
        data_root = Path(config.data_root) if config.data_root else user_cache_path("backflow")
        return self._prepare_dataset(name, path, config.dataset.classes, data_root, Path(config.out), logger.info)
