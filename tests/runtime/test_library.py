"""Loading the extension, and what its launchers refuse."""

import sys
from types import SimpleNamespace

import pytest

import hpc_ops
from hpc_ops.runtime import library


@pytest.fixture
def installed(monkeypatch):
    """Puts a module, or None for a failing import, in the extension's place."""

    def forget():
        library.extension.cache_clear()
        library._launcher.cache_clear()

    forget()
    yield lambda module: monkeypatch.setitem(sys.modules, "hpc_ops._C", module)
    forget()


def test_a_missing_extension_gives_the_install_command(installed):
    installed(None)
    with pytest.raises(hpc_ops.KernelsNotBuiltError, match=r"not installed.*`pip install \.`"):
        library.launch("gemm_sm90", 0)


def test_a_partial_build_says_what_it_holds(installed):
    installed(SimpleNamespace(families="reduction", architectures="8.0"))
    with pytest.raises(hpc_ops.KernelsNotBuiltError, match=r"`gemm_sm90`.*reduction.*8\.0"):
        library.launch("gemm_sm90", 0)


@pytest.mark.parametrize(
    ("arguments", "kind", "words"),
    [
        ((0, 0, (2, 2)), TypeError, "a tuple of 1 fields"),
        ((0, 0, (2.5,)), TypeError, "integer"),
        ((0, 0, (2**31,)), OverflowError, "past a kernel's limit of 2147483647"),
        ((-1, 0, (2,)), RuntimeError, "resident_clusters.*device index"),
    ],
)
def test_a_launcher_refuses_bad_fields_before_it_touches_cuda(arguments, kind, words):
    extension = pytest.importorskip("hpc_ops._C")
    with pytest.raises(kind, match=words):
        extension.resident_clusters(*arguments)
