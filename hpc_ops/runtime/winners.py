"""The file in which `autotune` keeps the fastest plan of each problem, by card."""

import json
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from hpc_ops.runtime import cards, config
from hpc_ops.runtime.errors import TuningFileError

VERSION = 1
_LOCK_WAIT_SECONDS = 60
_ADVICE = "Delete it with `python -m hpc_ops tune --clear`, or set another `tuning_dir`."


class Winner(NamedTuple):
    plan: str
    us: float
    # What the planner chooses by itself.
    untuned_plan: str
    untuned_us: float


# By the card's name, and then by the problem's key.
Winners = dict[str, dict[str, Winner]]

# Called when what `for_device` answers may have changed.
observers: list[Callable[[], None]] = []
_folder: str | None = None


def path() -> Path:
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(config.current.tuning_dir or Path(user_cache, "hpc_ops"), "tuning.json")


def for_device(device: int) -> dict[str, Winner]:
    """From the file as it was when this process first planned, or last wrote to it."""
    loaded = _loaded()
    return loaded.get(cards.name(device), {}) if loaded else {}


def read() -> Winners:
    file = path()
    try:
        return _parse(json.loads(file.read_bytes()))
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except json.JSONDecodeError as error:
        raise TuningFileError(f"{file}: expected JSON: {error}", _ADVICE) from None
    except (OSError, ValueError, RecursionError) as error:
        raise TuningFileError(f"{file}: {error}", _ADVICE) from None


def add(new: Winners) -> None:
    """Merges these into the file, with whatever other processes have added meanwhile."""
    with _locked() as file:
        merged = read()
        for card, entries in new.items():
            merged.setdefault(card, {}).update(entries)
        by_card = {
            card: {key: winner._asdict() for key, winner in sorted(entries.items())}
            for card, entries in sorted(merged.items())
        }
        target = file.resolve()
        draft = target.with_name(target.name + ".new")
        with draft.open("w", encoding="utf-8") as stream:
            stream.write(json.dumps({"version": VERSION, "cards": by_card}, indent=1) + "\n")
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(target)


def check_writable() -> None:
    """Raises what `add` would, before any time is spent on tuning."""
    with _locked():
        read()


def clear() -> None:
    with _locked() as file:
        file.unlink(missing_ok=True)


@contextmanager
def _locked() -> Iterator[Path]:
    from filelock import FileLock  # It imports asyncio, which few programs need.

    file = path()
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{file}.lock", timeout=_LOCK_WAIT_SECONDS):
            yield file
    except OSError as error:
        raise TuningFileError(
            f"{file}: expected to be able to write it, got {error}",
            "The setting `tuning_dir` picks another folder.",
        ) from None
    _forget()


def _parse(content: Any) -> Winners:
    version = _expect(content, dict, "the file").get("version")
    if _expect(version, int, "`version`") != VERSION:
        writer = ", which a newer hpc_ops writes" if version > VERSION else ""
        raise ValueError(f"expected version {VERSION}, got version {version}{writer}")
    return {
        card: {key: _winner(key, entry) for key, entry in _expect(entries, dict, card).items()}
        for card, entries in _expect(content.get("cards"), dict, "`cards`").items()
    }


def _winner(key: str, entry: Any) -> Winner:
    fields, kinds = _expect(entry, dict, key), Winner.__annotations__.items()
    return Winner(*(_expect(fields.get(name), kind, f"`{name}` of {key}") for name, kind in kinds))


def _expect(value: Any, kind: type, what: str) -> Any:
    if kind is float and type(value) is int and abs(value) < 2**63:
        return float(value)
    if type(value) is not kind:
        expected = {dict: "an object", str: "a string", int: "a whole number", float: "a number"}
        raise ValueError(f"expected {what} to be {expected[kind]}, got {json.dumps(value)[:40]}")
    return value


@cache
def _loaded() -> Winners:
    try:
        return read()
    except TuningFileError as error:
        warnings.warn(f"{error} Until then, plans are untuned.", RuntimeWarning, stacklevel=2)
        return {}


def _forget() -> None:
    _loaded.cache_clear()
    for observer in observers:
        observer()


def _follow(settings: config.Settings) -> None:
    global _folder
    if settings.tuning_dir != _folder:
        _folder = settings.tuning_dir
        _forget()


config.observers.append(_follow)
if isinstance(config.current, config.Settings):
    _follow(config.current)
