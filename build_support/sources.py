"""Finds the families and source files under csrc/."""

from pathlib import Path

from build_support.architectures import HOPPER
from build_support.options import Options

SHARED = ("binding", "core", "device", "tile")


def find_families(root: Path) -> list[str]:
    return sorted({_folder(source) for source in _all_sources(root)}.difference(SHARED))


def find_sources(root: Path, options: Options) -> list[Path]:
    """The files to compile, relative to `root`."""
    return [
        source
        for source in _all_sources(root)
        if _folder(source) in (*SHARED, *options.families)
        and (HOPPER in options.targets or not is_hopper_only(source))
    ]


def is_hopper_only(source: Path) -> bool:
    return "sm90" in source.parent.parts


def _all_sources(root: Path) -> list[Path]:
    paths = root.glob("csrc/*/**/*")
    return sorted(path.relative_to(root) for path in paths if path.suffix in (".cpp", ".cu"))


def _folder(source: Path) -> str:
    return source.parts[1]
