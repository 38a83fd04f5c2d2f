"""Writes the compile and link commands as a ninja file."""

import os
import shlex
import sysconfig
from collections.abc import Iterable
from pathlib import Path

from build_support import BUILD_DIR
from build_support.options import Options
from build_support.sources import is_hopper_only
from build_support.toolkit import Toolkit

LIBRARY = BUILD_DIR / "_C.abi3.so"

_MODULE = Path("csrc/binding/module.cpp")
_EXPORTS = Path("build_support/exports.map")
# NDEBUG matters on the device too: an assert in CUTLASS is a call, which serialises wgmma.
_COMMON_FLAGS = ["-std=c++20", "-O3", "-DNDEBUG", "-Icsrc"]
_HOST_FLAGS = ["-fPIC", "-fvisibility=hidden", "-fvisibility-inlines-hidden"]
_ROUTINE_PTXAS_LINE = (
    "^ptxas info +: ([0-9]+ bytes gmem|Compil|Function properties|Used )|bytes stack frame"
)

# Plain depfiles rather than `deps = gcc`: ninja's database forgets objects that the current
# variant does not mention, and they would be compiled again on switching back.
_RULES = f"""\
rule cxx
  description = c++  $in
  command = $cxx $flags -MD -MF $out.d -c $in -o $out
  depfile = $out.d

rule nvcc
  description = nvcc $in
  command = $nvcc $flags -MD -MF $out.d -c $in -o $out >$report 2>&1; status=$$?; $
      grep -Ev '{_ROUTINE_PTXAS_LINE}' $report; exit $$status
  depfile = $out.d

rule link
  description = link $out
  command = $link $in -o $out -lcudart_static -ldl -lpthread -lrt
"""


def object_path(source: Path, options: Options) -> Path:
    """One folder for each set of flags, so that variants of the build keep each other's work."""
    if source.suffix == ".cpp":
        variant = "host"
    elif is_hopper_only(source):
        variant = "sm_90a"
    else:
        variant = "-".join(target.code for target in options.targets)
    return BUILD_DIR / variant / f"{source.relative_to('csrc')}.o"


def report_path(source: Path, options: Options) -> Path:
    """Where all that nvcc and ptxas said about a .cu file is kept."""
    return object_path(source, options).with_suffix(".log")


def ninja_file(sources: list[Path], options: Options, toolkit: Toolkit, cutlass: Path) -> str:
    *launcher, compiler = shlex.split(os.environ.get("CXX") or "g++")
    cxx = [
        *launcher,
        compiler,
        *_COMMON_FLAGS,
        *_HOST_FLAGS,
        "-Wall",
        "-Wextra",
        "-Wno-missing-field-initializers",  # leaving trailing members zero is the C API's idiom
        "-DPy_LIMITED_API=0x030B0000",
        *_system_includes([cutlass, *toolkit.include_dirs, sysconfig.get_path("include")]),
    ]
    nvcc = [
        str(toolkit.nvcc),
        f"-ccbin={compiler}",
        *_COMMON_FLAGS,
        f"-Xcompiler={','.join(_HOST_FLAGS)}",
        "--expt-relaxed-constexpr",
        "--compress-mode=size",
        "-Xfatbin=-compress-all",
        "-Xptxas=-v",
        *_system_includes([cutlass]),
    ]
    link = [compiler, "-shared", f"-Wl,--version-script={_EXPORTS}"]
    link += [f"-L{folder}" for folder in toolkit.library_dirs]

    lines = [f"builddir = {BUILD_DIR}"]
    lines += [_variable("cxx", cxx), _variable("nvcc", nvcc), _variable("link", link), "", _RULES]
    for source in sources:
        rule = "nvcc" if source.suffix == ".cu" else "cxx"
        lines.append(f"build {object_path(source, options)}: {rule} {source}")
        lines.append(_variable("  flags", _source_flags(source, options)))
        if rule == "nvcc":
            lines.append(f"  report = {report_path(source, options)}")
    objects = " ".join(str(object_path(source, options)) for source in sources)
    lines.append(f"build {LIBRARY}: link {objects} | {_EXPORTS}")
    return "\n".join(lines) + "\n"


def _source_flags(source: Path, options: Options) -> list[str]:
    if source == _MODULE:
        return [
            f'-DHPC_OPS_ARCHITECTURES="{" ".join(map(str, options.targets))}"',
            f'-DHPC_OPS_FAMILIES="{" ".join(options.families)}"',
        ]
    if source.suffix == ".cpp":
        return []
    if is_hopper_only(source):
        return ["-gencode=arch=compute_90a,code=sm_90a"]
    return [f"-gencode=arch=compute_{t.capability},code={t.code}" for t in options.targets]


def _system_includes(folders: Iterable[Path | str]) -> list[str]:
    return [word for folder in folders for word in ("-isystem", str(folder))]


def _variable(name: str, words: list[str]) -> str:
    return f"{name} = {shlex.join(words).replace('$', '$$')}"
