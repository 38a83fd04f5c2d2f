"""Settings: one process-wide object, since autograd's threads see no context variable."""

import difflib
import os
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, cast

import torch

from hpc_ops.runtime import logs
from hpc_ops.runtime.errors import SettingsError

_PREFIX = "HPC_OPS_"
_FILE_VARIABLE = "HPC_OPS_CONFIG"
_BUILD_PREFIX = "HPC_OPS_BUILD_"
_SWITCH_WORDS = {
    **dict.fromkeys(("1", "true", "yes", "on"), True),
    **dict.fromkeys(("0", "false", "no", "off"), False),
}
_LOG_LEVELS = ("DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL")
_MOST_TUNING_RUNS = 1000


class Settings(NamedTuple):
    """The values in force; docs/settings.md says what each does."""

    strict: bool = False
    portable: bool = False
    nvtx: bool = False
    log_level: str | None = None
    log_file: str | None = None
    tuning_dir: str | None = None
    tuning_runs: int = 7


class _Invalid:
    """Takes the place of settings that failed to load, and raises their error at each use.

    Raising it on import would also stop `python -m hpc_ops doctor`, which explains it.
    """

    def __init__(self, error: SettingsError) -> None:
        self.message = str(error)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        raise SettingsError(self.message)


current = Settings()
# Called after each change.
observers: list[Callable[[Settings], None]] = []


def current_settings() -> Settings:
    """The settings in force now."""
    return current._replace()


class settings:
    """Changes settings at once and for every thread. As a context manager, until the block ends."""

    def __init__(self, **changes: object) -> None:
        refuse_while_compiling("settings")
        self._previous = current
        install(current._replace(**_validated(changes, "hpc_ops.settings")))

    def __enter__(self) -> Settings:
        return current

    def __exit__(self, *exception: object) -> None:
        install(self._previous)


def refuse_while_compiling(name: str) -> None:
    if torch.compiler.is_compiling():
        raise RuntimeError(f"hpc_ops.{name}: use it around a compiled function, not inside one")


def config_path(environment: Mapping[str, str] = os.environ) -> Path:
    if named := environment.get(_FILE_VARIABLE):
        return Path(os.path.expanduser(named))
    folder = environment.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return Path(folder, "hpc_ops", "config.toml")


def load(environment: Mapping[str, str] = os.environ) -> Settings:
    """The defaults, overridden by the config file, overridden by `HPC_OPS_*` variables."""
    path = config_path(environment)
    values = _read_file(path) if environment.get(_FILE_VARIABLE) or os.path.isfile(path) else {}
    for variable, text in environment.items():
        is_ours = variable.startswith(_PREFIX) and not variable.startswith(_BUILD_PREFIX)
        if is_ours and variable != _FILE_VARIABLE and text:
            key = variable.removeprefix(_PREFIX).lower()
            values |= _validated({key: text}, f"hpc_ops: variable {variable}")
    return Settings(**values)


def _read_file(path: Path) -> dict[str, Any]:
    source = f"hpc_ops: config file {path}"
    try:
        return _validated(tomllib.loads(path.read_text(encoding="utf-8-sig")), source)
    except (OSError, UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
        raise SettingsError(f"{source}: expected a readable TOML file in UTF-8: {error}") from None


def _validated(values: Mapping[str, object], source: str) -> dict[str, Any]:
    return {key: _parse(key, value, source) for key, value in values.items()}


def _parse(key: str, value: object, source: str) -> object:
    if key not in Settings._fields:
        close = difflib.get_close_matches(key.lower(), Settings._fields, n=1)
        hint = f" (did you mean {close[0]!r}?)" if close else ""
        known = ", ".join(Settings._fields)
        raise SettingsError(f"{source}: unknown setting {key!r}{hint}; the settings are {known}")
    word = str(value).strip()
    if isinstance(Settings._field_defaults[key], bool):
        if word.lower() in _SWITCH_WORDS:
            return _SWITCH_WORDS[word.lower()]
        expected = "true or false"
    elif key == "tuning_runs":
        if word.isdecimal() and len(word) < 5 and 1 <= int(word) <= _MOST_TUNING_RUNS:
            return int(word)
        expected = f"a whole number from 1 to {_MOST_TUNING_RUNS}"
    elif value is None:
        return None
    elif key == "log_level":
        if word.upper() in _LOG_LEVELS:
            return word.upper()
        expected = "one of " + ", ".join(_LOG_LEVELS)
    else:
        if isinstance(value, str | os.PathLike) and word:
            return os.path.abspath(os.path.expanduser(value))
        expected = "a path"
    raise SettingsError(f"{source}: expected `{key}` to be {expected}, got {value!r}")


def install(new: Settings) -> None:
    """Puts all of these settings in force."""
    global current
    logs.configure(new.log_level, new.log_file)
    current = new
    for observer in observers:
        observer(new)


try:
    install(load())
except SettingsError as error:
    current = cast(Settings, _Invalid(error))
