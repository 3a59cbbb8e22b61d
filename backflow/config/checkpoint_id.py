"""The id of the base checkpoint from which a set-up starts. Imports no torch."""

from typing import Any

from backflow.config.schema import PRETRAIN_KEYS
from backflow.store.shards import PRETRAIN_STEP_KEYS, hash_setup


def hash_checkpoint(settings: dict[str, Any], seed: int) -> str:
    keys = ("data", "dataset.task", "normalise", "stage.checkpoint", *PRETRAIN_KEYS, *PRETRAIN_STEP_KEYS)
    selected = {key: value for key, value in settings.items() if key in keys or key.startswith("model.")}
    return hash_setup(selected | {"seed": seed})
