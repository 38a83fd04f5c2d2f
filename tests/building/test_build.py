"""Whole builds of a toy project, through the commands that users run."""

import os
import re
import subprocess
import sys
import tarfile
import zipfile
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.slow
needs_compiler = pytest.mark.skipif(
    torch.version.cuda is None or find_spec("cutlass_library") is None,
    reason="needs a CUDA build of torch and the packages that `make build` installs",
)

SLOW_KERNELS = """
    __global__ void unsplit() { asm volatile("setmaxnreg.inc.sync.aligned.u32 240;"); }
    __global__ void __launch_bounds__(1024, 2) crowded(volatile float* data) {
      float held[64];
      #pragma unroll
      for (int i = 0; i < 64; ++i) held[i] = data[i];
      #pragma unroll
      for (int i = 0; i < 64; ++i) data[i] = held[63 - i];
    }
"""


def python(folder: Path, *arguments: str, status: int = 0, **variables: str) -> str:
    result = subprocess.run(
        [sys.executable, *arguments],
        cwd=folder,
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert result.returncode == status, result.stdout
    return result.stdout


def build(project: Path, **variables: str) -> set[str]:
    """The names of the files that the build compiled or linked."""
    output = python(project, "-m", "build_support", **variables)
    assert "Used" not in output
    return set(re.findall(r"^\[\d+/\d+\] .*/(\S+)$", output, re.MULTILINE))


def built_for(folder: Path) -> str:
    return python(folder, "-c", "from hpc_ops import _C; print(_C.__doc__)").strip()


def package(project: Path, kind: str, **variables: str) -> Path:
    code = f"from build_support import backend; backend.build_{kind}('dist')"
    python(project, "-c", code, **variables)
    (archive,) = (project / "dist").iterdir()
    return archive


@needs_compiler
def test_rebuilds_do_only_what_changed(project):
    relink = {"module.cpp", "_C.abi3.so"}
    assert build(project) == relink | {"ops.cpp", "hopper.cu", "portable.cu"}
    assert built_for(project) == "8.0 9.0 9.0+PTX|gemm reduction"
    assert build(project) == set()

    assert build(project, TORCH_CUDA_ARCH_LIST="9.0a") == relink | {"portable.cu"}
    assert build(project, HPC_OPS_BUILD_FAMILIES="gemm") == relink
    assert built_for(project) == "8.0 9.0 9.0+PTX|gemm"
    assert build(project) == relink

    (project / "csrc/device/value.h").write_text("constexpr int kValue = 2;\n")
    assert build(project) == {"portable.cu", "_C.abi3.so"}


@needs_compiler
def test_spill_check_judges_the_current_build(project):
    (project / "csrc/gemm/sm90/hopper.cu").write_text(SLOW_KERNELS)
    build(project)
    output = python(project, "-m", "build_support.spills", status=1)
    assert re.search(r"crowded spills \d+ bytes", output)
    assert "'setmaxnreg' ignored" in output

    build(project, HPC_OPS_BUILD_FAMILIES="reduction")
    assert re.search(r"sm_80 +\d+ +0 +0 +portable", python(project, "-m", "build_support.spills"))

    (project / "csrc/reduction/portable.cu").write_text("#error unfinished\n")
    assert "unfinished" in python(project, "-m", "build_support", status=1)
    assert "expected a finished build" in python(project, "-m", "build_support.spills", status=1)


@needs_compiler
def test_an_architecture_that_nvcc_lacks_is_an_error(project):
    output = python(project, "-m", "build_support", status=1, TORCH_CUDA_ARCH_LIST="9.9")
    assert re.search(r"TORCH_CUDA_ARCH_LIST: expected .* got 9\.9", output)


@needs_compiler
def test_the_sdist_builds_an_abi3_wheel_with_one_export(project, tmp_path):
    with tarfile.open(package(project, "sdist")) as sdist:
        sdist.extractall(tmp_path, filter="data")
    wheel = package(tmp_path / "hpc_ops-1.2.3", "wheel", TORCH_CUDA_ARCH_LIST="8.0")
    assert wheel.name.startswith("hpc_ops-1.2.3-cp311-abi3-linux")

    site = tmp_path / "site"
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
    assert built_for(site) == "8.0|gemm reduction"
    command = ["nm", "--dynamic", "--defined-only", site / "hpc_ops/_C.abi3.so"]
    assert subprocess.check_output(command, text=True).split()[2::3] == ["PyInit__C"]


def test_a_wheel_without_kernels_is_pure(project):
    (project / "hpc_ops/_C.abi3.so").write_text("left by an earlier build in place")
    wheel = package(project, "wheel", HPC_OPS_BUILD_KERNELS="0")
    assert wheel.name == "hpc_ops-1.2.3-py3-none-any.whl"
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    assert "hpc_ops-1.2.3.dist-info/licenses/THIRD_PARTY_NOTICES.md" in names
    assert {name for name in names if "dist-info" not in name} == {
        "hpc_ops/__init__.py",
        "hpc_ops/_version.py",
        "hpc_ops/py.typed",
    }
