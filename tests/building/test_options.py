"""What gets built, given the variables and the installed torch."""

import sys
from pathlib import Path

import pytest

from build_support import BuildError
from build_support.options import read_options, skip_reason
from build_support.requirements import installed_file, kernel_requirements
from build_support.sources import find_families, find_sources

FAMILIES = ["gemm", "reduction"]


@pytest.fixture(autouse=True)
def torch_version_file(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Path:
    """Puts a CUDA torch on Linux in the build's view, whatever this machine has."""
    package = tmp_path / "site/torch"
    package.mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "version.py").write_text("cuda = '13.0'")
    monkeypatch.syspath_prepend(package.parent)
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: {0, 1}, raising=False)
    return package / "version.py"


@pytest.mark.parametrize(
    ("listed", "expected"),
    [
        ("", "8.0 9.0 9.0+PTX"),
        ("8.0;9.0a", "8.0 9.0"),
        ("12.0+PTX 9.0a 9.0;", "9.0 12.0 12.0+PTX"),
        ("Ampere;Hopper", "8.0 8.6 8.6+PTX 9.0 9.0+PTX"),
    ],
)
def test_architecture_lists(monkeypatch, listed, expected):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
    assert " ".join(map(str, read_options(FAMILIES).targets)) == expected


def test_old_architectures_are_dropped_with_a_notice(monkeypatch, capsys):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "7.5;8.6")
    assert [target.code for target in read_options(FAMILIES).targets] == ["sm_86"]
    assert "leaving out 7.5" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("TORCH_CUDA_ARCH_LIST", "sm_90"),
        ("TORCH_CUDA_ARCH_LIST", "8.0,9.0"),
        ("HPC_OPS_BUILD_FAMILIES", "gem"),
        ("HPC_OPS_BUILD_KERNELS", "no"),
        ("MAX_JOBS", "0"),
        ("MAX_JOBS", "many"),
    ],
)
def test_a_bad_value_names_its_variable(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(BuildError, match=f"{name}: expected .* got '?{value}"):
        skip_reason()
        read_options(FAMILIES)


def test_a_misspelt_variable_is_an_error(monkeypatch):
    monkeypatch.setenv("HPC_OPS_BUILD_FAMILY", "gemm")
    with pytest.raises(BuildError, match="got HPC_OPS_BUILD_FAMILY"):
        skip_reason()


@pytest.mark.parametrize(
    ("name", "value"), [("HPC_OPS_BUILD_KERNELS", "0"), ("TORCH_CUDA_ARCH_LIST", "7.5")]
)
def test_variables_that_skip_the_kernels(monkeypatch, name, value):
    assert skip_reason() is None
    monkeypatch.setenv(name, value)
    assert name in skip_reason()
    assert kernel_requirements() == []


def test_a_torch_without_cuda_skips_the_kernels(torch_version_file):
    torch_version_file.write_text("cuda = None")
    assert "not a CUDA build" in skip_reason()


def test_other_systems_skip_the_kernels(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    assert "darwin" in skip_reason()


def test_compiler_wheels_are_required_without_a_toolkit(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert "nvidia-cuda-nvcc==13.0.*" in kernel_requirements()


def test_a_missing_package_gives_the_command_that_installs_it():
    with pytest.raises(BuildError, match=r"absent-package, got none.*pip install .*nvidia-cutlass"):
        installed_file("absent-package", "bin/tool")


@pytest.mark.parametrize(
    ("architectures", "families", "expected"),
    [
        ("9.0", "", ["module.cpp", "hopper.cu", "ops.cpp", "portable.cu"]),
        ("8.0;12.0", "", ["module.cpp", "portable.cu"]),
        ("9.0a", "gemm", ["module.cpp", "hopper.cu", "ops.cpp"]),
    ],
)
def test_sources(project, monkeypatch, architectures, families, expected):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", architectures)
    monkeypatch.setenv("HPC_OPS_BUILD_FAMILIES", families)
    assert find_families(project) == FAMILIES
    assert [source.name for source in find_sources(project, read_options(FAMILIES))] == expected
