"""From a command line to one resolved config for each job. The only module that composes with Hydra."""

import itertools
import math
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple, cast

import yaml
from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.core.utils import JobRuntime, setup_globals
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from backflow.cli import parse_path
from backflow.config.arguments import build_parser
from backflow.config.option_files import CheckedRepository
from backflow.config.seed_lists import abbreviate_override, expand_placeholders
from backflow.errors import BackflowError

_PACKAGE = Path(__file__).parents[1]
# A wheel has conf/ inside the package, and a checkout has it beside the package.
CONFIG_DIRECTORY = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
MAX_JOBS = 20_000
LIST_GROUPS = ("break", "metric", "experiment")  # in other groups, Hydra would silently merge a list's options


class ComposedConfig(NamedTuple):
    """One job's resolved config, and the option chosen from each group."""

    values: dict[str, Any]
    choices: dict[str, Any]

    @property
    def experiment(self) -> str:
        chosen = self.choices.get("experiment") or []
        return "+".join(sorted([chosen] if isinstance(chosen, str) else chosen))


class Composer:
    """A parsed command. `paths` are the keys whose values are taken literally, although Hydra would reject them."""

    def __init__(self, module: str, config_name: str, paths: Sequence[str], description: str, arguments: Sequence[str]):
        self.config_name, self.path_keys = config_name, paths
        parser = build_parser(module, description)
        self.flags = parser.parse_intermixed_args(arguments)
        self.flags.config_dir = parse_path(self.flags.config_dir) if self.flags.config_dir else None
        self.command = f"cd {shlex.quote(str(Path.cwd()))} && python -m {module} {shlex.join(arguments)}"
        self.loader = _make_loader(self.flags.config_dir)
        if self.flags.help:
            print(parser.format_help(), self._format_options(), sep="\n")
            sys.exit(0)
        self.overrides, self.paths = self._split_paths()
        self._defaults: dict[tuple[str, ...], dict[str, Any]] = {}

    @property
    def python_path(self) -> list[str]:
        """The directories from which a user's `_target_` is imported."""
        return [str(directory) for directory in (self.flags.config_dir, Path.cwd()) if directory]

    def _format_options(self) -> str:
        text = (CONFIG_DIRECTORY / f"{self.config_name}.yaml").read_text(encoding="utf-8")
        lines = ["groups, as in group=option; an option's own keys are set as in group.key=value:"]
        for entry in yaml.safe_load(text)["defaults"]:
            for group, default in entry.items() if isinstance(entry, dict) else ():
                default_text = f"[{','.join(default)}]" if isinstance(default, list) else default or "unset"
                lines.append(f"  {group}: {', '.join(self.loader.get_group_options(group))} (default {default_text})")
        lines.append("  hydra/launcher: slurm, submitit_slurm, submitit_local (default: local)")
        keys = text.partition("\n\n")[2] + (CONFIG_DIRECTORY / "common.yaml").read_text(encoding="utf-8")
        return "\n".join([*lines, "", "keys and their defaults:", *(f"  {line}" for line in keys.splitlines())])

    def _split_paths(self) -> tuple[list[str], dict[str, list[str | None]]]:
        remaining, paths = list[str](), dict[str, list[str | None]]()
        for override in self.flags.overrides:
            key, equals, value = override.lstrip("+").partition("=")
            if key == "experiment" and any(previous.lstrip("+").startswith("experiment=") for previous in remaining):
                raise BackflowError("experiment is given twice. Combine experiments as in 'experiment=[paper,fast]'.")
            if not equals or key not in self.path_keys:
                remaining.append(f"{key}={value}" if key == "experiment" else abbreviate_override(override))
            elif not value:
                raise BackflowError(f"{key}= is empty; expected a path.")
            else:
                swept = self.flags.multirun and key not in ("out", "data_root") and not parse_path(value).exists()
                parts = value.split(",") if swept else [value]
                paths[key] = [None if part == "null" else str(parse_path(part)) for part in parts]
        return remaining, paths

    def _load_config(self, overrides: Sequence[str]) -> DictConfig:
        return self.loader.load_configuration(self.config_name, list(overrides), RunMode.RUN)

    def _parse_overrides(self, overrides: Sequence[str]) -> list[Override]:
        parser, parsed = OverridesParser.create(self.loader), []
        for line in overrides:
            try:
                parsed += parser.parse_overrides([line])
            except OverrideParseException as error:
                reason = str(error).splitlines()[0]
                raise BackflowError(f"{line}: expected key=value, as in repeats=8 or 'seeds=[0]' ({reason}).") from None
            self._check_choice(parsed[-1])
        return parsed

    def _check_choice(self, item: Override) -> None:
        """A group takes one name, or for some groups a list of names."""
        group, value = item.key_or_group, item.value()
        is_valid = item.is_delete() or item.is_sweep_override() or isinstance(value, str)
        if not is_valid and (options := self.loader.get_group_options(group)):
            if not isinstance(value, list):
                raise BackflowError(f"{item.input_line} is unknown. Choose from {', '.join(options)}.")
            if group not in LIST_GROUPS:
                raise BackflowError(f"{item.input_line}: a job has one {group}. Sweep with -m {group}=a,b.")

    @cached_property
    def root_config(self) -> DictConfig:
        """The config of the command as a whole, with Hydra's own node."""
        with _wrap_hydra_errors(self.loader):
            parsed = self._parse_overrides(self.overrides)
            if any(item.key_or_group == "experiment" and item.is_sweep_override() for item in parsed):
                raise BackflowError("experiment cannot be swept. Combine them as in 'experiment=[paper,fast]'.")
            return self.loader.load_configuration(self.config_name, self.overrides, RunMode.MULTIRUN)

    def expand_sweep(self) -> list[ComposedConfig]:
        """Return each job's config. For a key that both sweep, the command line overrides the experiment."""
        hydra = self.root_config.hydra
        with _wrap_hydra_errors(self.loader):
            preset = [abbreviate_override(f"{key}={value}") for key, value in (hydra.sweeper.params or {}).items()]
            parsed = self._parse_overrides([*preset, *self.overrides])
            axes = {item.key_or_group: self._expand_override(item) for item in parsed}
            swept = [key for key, values in axes.items() if len(values) > 1]
            if swept and not (self.flags.multirun or hydra.mode == RunMode.MULTIRUN):
                hint = ", or write [a,b] for one job" if swept[0] in (*LIST_GROUPS, "seeds") else ""
                raise BackflowError(f"{swept[0]} has several values. Add -m to run a job for each{hint}.")
            count = math.prod(map(len, axes.values())) * math.prod(map(len, self.paths.values()))
            if count > MAX_JOBS:
                raise BackflowError(f"The sweep has {count} jobs, and the limit is {MAX_JOBS}. Split it.")
            return [
                self._compose_job(overrides, dict(zip(self.paths, paths, strict=True)))
                for overrides in itertools.product(*axes.values())
                for paths in itertools.product(*self.paths.values())
            ]

    def _expand_override(self, override: Override) -> list[str]:
        if not override.is_sweep_override():
            return [str(override.input_line)]
        if not override.is_discrete_sweep():
            raise BackflowError(f"{override.input_line}: sweep over a list, range() or glob().")
        values = itertools.islice(override.sweep_string_iterator(), MAX_JOBS + 1)
        if lines := [f"{override.get_key_element()}={value}" for value in values]:
            return lines
        options = ", ".join(self.loader.get_group_options(override.key_or_group))
        raise BackflowError(f"{override.input_line} matches nothing." + (f" Choose from {options}." if options else ""))

    def _compose_job(self, overrides: Sequence[str], paths: dict[str, str | None]) -> ComposedConfig:
        parsed, config = self._parse_overrides(overrides), self._load_config(overrides)
        choices = cast(dict[str, Any], OmegaConf.to_container(config.hydra.runtime.choices))
        for item in parsed:
            if item.key_or_group == "experiment":
                choices["experiment"] = item.value()  # Hydra does not record a list
        values = _resolve_config(config)
        for key in self.path_keys:
            group, _, leaf = key.rpartition(".")
            node = values.get(group, {}) if group else values
            if path := paths.get(key, node.get(leaf)):
                node[leaf] = str(parse_path(str(path)))  # absolute, because a job's working directory may differ
            elif key in paths:
                node[leaf] = None
        return ComposedConfig(values, choices)

    def get_launcher_options(self) -> dict[str, Any]:
        launcher = self.root_config.hydra.launcher
        with _wrap_hydra_errors(self.loader):
            options = {key: launcher[key] for key in launcher if key != "submitit_folder"}
            return {k: OmegaConf.to_object(v) if OmegaConf.is_config(v) else v for k, v in options.items()}

    def compose_launcher(self, directory: Path) -> DictConfig:
        """Return a config with only the command's `hydra` overrides, which writes its files to `directory`."""
        sweep_directory = str(directory).replace("${", "\\${") + "/${now:%Y-%m-%d_%H-%M-%S}"
        quoted = QuotedString(sweep_directory, Quote.single).with_quotes()
        overrides = [line for line in self.overrides if line.lstrip("+~").startswith("hydra")]
        launcher = f"hydra/launcher={self.root_config.hydra.runtime.choices['hydra/launcher']}"
        return self._load_config([launcher, *overrides, f"hydra.sweep.dir={quoted}"])

    def get_defaults(self, *overrides: str) -> dict[str, Any]:
        """Return the config that these overrides alone would give."""
        if overrides not in self._defaults:
            with _wrap_hydra_errors(self.loader):
                self._defaults[overrides] = _resolve_config(self._load_config(overrides), throw_on_missing=False)
        return self._defaults[overrides]

    def get_option(self, group: str, name: str) -> dict[str, Any]:
        """Return an option's keys as its file sets them."""
        return load_builtin(group, name) or self.get_defaults(f"{group}={name}")[group]


@cache
def load_builtin(group: str, name: str) -> dict[str, Any] | None:
    """Return a built-in option if its file has no defaults list. Reading it is much faster than composing."""
    path = CONFIG_DIRECTORY / group / f"{name}.yaml"
    values = cast(dict[str, Any], OmegaConf.to_container(OmegaConf.load(path))) if path.is_file() else None
    return None if values and "defaults" in values else values


def _make_loader(config_dir: Path | None) -> ConfigLoaderImpl:
    version.setbase("1.3")
    setup_globals()
    JobRuntime().set("name", "backflow")
    search_path = create_config_search_path(f"file://{CONFIG_DIRECTORY}")
    if config_dir:
        if not config_dir.is_dir():
            raise BackflowError(f"--config-dir {config_dir} is not a directory.")
        # Of two files with one name, one would be ignored, and tables would label the user's option as built-in.
        for builtin_path in CONFIG_DIRECTORY.rglob("*.yaml"):
            user_path = config_dir / builtin_path.relative_to(CONFIG_DIRECTORY)
            if user_path.is_file() and user_path.read_bytes() != builtin_path.read_bytes():
                raise BackflowError(f"{user_path} has the name of a built-in config file. Rename it.")
        search_path.prepend("command-line", f"file://{config_dir}", anchor="main")
    loader = ConfigLoaderImpl(search_path)
    loader.repository = CheckedRepository(search_path)
    return loader


def _resolve_config(config: DictConfig, throw_on_missing: bool = True) -> dict[str, Any]:
    masked = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
    return expand_placeholders(OmegaConf.to_container(masked, resolve=True, throw_on_missing=throw_on_missing))


@contextmanager
def _wrap_hydra_errors(loader: ConfigLoaderImpl) -> Iterator[None]:
    try:
        yield
    except MissingConfigException as error:
        group, _, option = (error.missing_cfg_file or "").rpartition("/")
        options = ", ".join(loader.get_group_options(group))
        raise BackflowError(f"{group}={option} is unknown. Choose from {options}.") from None
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError) as error:
        message = str(error) or str(error.__cause__)
        if unknown := re.match(r"Could not override '(.*?)'\.\nTo append", message):
            message = f"{unknown[1]}: unknown key; see --help. Write +{unknown[1]}=VALUE to add one to a _target_."
        raise BackflowError(message) from None
