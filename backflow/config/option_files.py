"""Loading and validating the YAML files that Hydra composes."""

from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from pathlib import Path

import yaml
from hydra._internal.config_repository import ConfigRepository
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from backflow.config.seed_lists import abbreviate_node
from backflow.errors import BackflowError

# The config node in which each group's options belong. Those of `breaks` and `metrics` go in a child of their name.
NODE_BY_GROUP = {group: group for group in ("dataset", "model", "regime", "stage", "optimizer", "setting", "data")}
NODE_BY_GROUP |= {"break": "breaks", "metric": "metrics"}
_results_with_long_lists: dict[tuple[Path, bytes], ConfigResult] = {}  # Hydra loads each file again for each job


class CheckedRepository(ConfigRepository):
    """Names the file in every error, which Hydra does not."""

    def load_config(self, config_path: str) -> ConfigResult | None:
        if not (path := self._find_file(config_path)):
            return super().load_config(config_path)
        try:
            header = _read_header(path)
            cache_key = path, path.read_bytes()
            result = deepcopy(_results_with_long_lists.get(cache_key)) or super().load_config(config_path)
        except UnicodeDecodeError as error:
            raise BackflowError(f"{path} is not UTF-8 ({error}). Save it as UTF-8.") from None
        except (yaml.YAMLError, OmegaConfBaseException, HydraException, ValueError, OSError, AssertionError) as error:
            raise BackflowError(f"{path} is not a valid config file: {error}") from None
        if not result or not isinstance(result.config, DictConfig):
            raise BackflowError(f"{path} is not a valid config file: expected lines of `key: value`, found a list.")
        self._check_package(path, config_path.removesuffix(".yaml"), header["package"] or "")
        result.header = header
        if config_path.partition("/")[0] not in NODE_BY_GROUP and abbreviate_node(result.config):
            _results_with_long_lists[cache_key] = deepcopy(result)
        return result

    def _find_file(self, config_path: str) -> Path | None:
        directories = [Path(source.path) for source in self.sources if source.scheme() == "file"]
        paths = (directory / f"{config_path.removesuffix('.yaml')}.yaml" for directory in directories)
        return next(filter(Path.is_file, paths), None)

    def _check_package(self, path: Path, config_path: str, package: str) -> None:
        """Refuse a header that would merge the file into another option, whose name its rows would then have."""
        group, _, option = config_path.partition("/")
        node, _, name = package.removeprefix("_global_.").partition(".")
        if group not in NODE_BY_GROUP or node not in NODE_BY_GROUP.values():
            return
        has_children, name = NODE_BY_GROUP[group] != group, name.partition(".")[0]
        is_foreign_name = has_children and name not in ("", option) and name in self._list_other_names(group, option)
        if node != NODE_BY_GROUP[group] or is_foreign_name:
            expected = f"{NODE_BY_GROUP[group]}.{path.stem}" if has_children else group
            raise BackflowError(
                f"{path}: its header `# @package {package}` names another option than {group}={option}. "
                f"Change it to `# @package {expected}`."
            )

    def _list_other_names(self, group: str, option: str) -> Iterator[str]:
        """Yield the file names of the group's other options, and the names in their headers."""
        for other in set(self.get_group_options(group)) - {option}:
            yield other
            with suppress(ValueError, OSError):  # an invalid file is reported when it is selected
                if path := self._find_file(f"{group}/{other}"):
                    yield (_read_header(path)["package"] or "").rpartition(".")[2]


def _read_header(path: Path) -> dict[str, str | None]:
    """Hydra ignores a header that follows a byte order mark."""
    return ConfigSource._get_header_dict(path.read_text(encoding="utf-8-sig"))
