"""`seeds=range(...)`, and placeholders for long seed lists, which Hydra would parse and copy for minutes."""

import json
import re
from contextlib import suppress
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import RangeSweep
from hydra.errors import HydraException
from omegaconf import DictConfig, ListConfig, OmegaConf

from backflow.config.schema import LIMITS
from backflow.errors import BackflowError
from backflow.store.filesystem import hash_json

MAX_INLINE_SEEDS = 100
_seeds_by_placeholder: dict[str, list[int]] = {}


def abbreviate_override(override: str) -> str:
    """Rewrite a range of seeds as a list, and a long list as a placeholder. Any other override is unchanged.

    >>> abbreviate_override("seeds=range(0,6,2)"), abbreviate_override("repeats=range(1,3)")
    ('seeds=[0, 2, 4]', 'repeats=range(1,3)')
    """
    key, _, value = override.partition("=")
    if key.strip("+ ") != "seeds":
        return override
    value = re.sub(r"\brange\([^()]*\)", lambda match: str(_parse_range(match[0])), value)
    return f"{key}=" + re.sub(r"\[[\d,\s]+\]", lambda match: _abbreviate_text(match[0]), value)


def abbreviate_node(config: DictConfig) -> bool:
    """Do the same for the `seeds` of a YAML file. Return whether they were a long list."""
    seeds = config.seeds if "seeds" in config and not OmegaConf.is_interpolation(config, "seeds") else None
    if is_long := isinstance(seeds, ListConfig) and len(seeds) > MAX_INLINE_SEEDS:
        config.seeds = _abbreviate_list(OmegaConf.to_container(seeds))
    elif isinstance(seeds, str) and seeds.startswith("range("):
        config.seeds = _abbreviate_list(_parse_range(seeds))
    return is_long


def expand_placeholders(values: Any) -> Any:
    if isinstance(values, dict):
        return {key: expand_placeholders(value) for key, value in values.items()}
    return _seeds_by_placeholder.get(values, values) if isinstance(values, str) else values


def _parse_range(text: str) -> list[int]:
    with suppress(HydraException, TypeError, ValueError, OverflowError):
        if isinstance(sweep := OverridesParser.create().parse_override(f"seeds={text}")._value, RangeSweep):
            seeds = range(sweep.start, sweep.stop, sweep.step)  # type: ignore[arg-type]
            if 0 < len(seeds) <= LIMITS["seeds"]:
                return list(seeds)
    raise BackflowError(f"seeds={text}: expected a non-empty range of integers; the limit is {LIMITS['seeds']} seeds.")


def _abbreviate_text(text: str) -> str:
    with suppress(ValueError):  # Hydra reports the syntax error
        return str(_abbreviate_list(json.loads(text)))
    return text


def _abbreviate_list(seeds: Any) -> Any:
    if len(seeds) <= MAX_INLINE_SEEDS or not all(isinstance(seed, int) for seed in seeds):
        return seeds
    _seeds_by_placeholder[placeholder := f"seeds_{hash_json(seeds)}"] = seeds
    return placeholder
