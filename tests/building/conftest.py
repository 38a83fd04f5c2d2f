import os
import shutil
from pathlib import Path

import pytest

from build_support import ROOT

_BUILD_FILES = ("setup.py", "pyproject.toml", "MANIFEST.in", "THIRD_PARTY_NOTICES.md")
_TOY_FILES = {
    "README.md": "A toy.\n",
    "hpc_ops/__init__.py": "",
    "hpc_ops/_version.py": '__version__ = "1.2.3"\n',
    "hpc_ops/py.typed": "",
    "csrc/binding/module.cpp": """
        #include <Python.h>
        #include <cuda_runtime.h>
        PyMODINIT_FUNC PyInit__C() {
          static PyModuleDef definition{};
          definition.m_base = PyModuleDef_HEAD_INIT;
          definition.m_name = "_C";
          definition.m_doc = HPC_OPS_ARCHITECTURES "|" HPC_OPS_FAMILIES;
          return PyModule_Create(&definition);
        }
    """,
    "csrc/device/value.h": "constexpr int kValue = 1;\n",
    "csrc/gemm/sm90/ops.cpp": "",
    "csrc/gemm/sm90/hopper.cu": """
        __global__ void hopper() { asm volatile("wgmma.fence.sync.aligned;"); }
    """,
    "csrc/reduction/portable.cu": """
        #include <cutlass/version.h>
        #include "device/value.h"
        __global__ void portable(int* out) { *out = kValue; }
    """,
}


@pytest.fixture(autouse=True)
def _default_build_variables(monkeypatch: pytest.MonkeyPatch) -> None:
    for name in list(os.environ):
        if name.startswith("HPC_OPS_BUILD_") or name in ("TORCH_CUDA_ARCH_LIST", "MAX_JOBS"):
            monkeypatch.delenv(name)


@pytest.fixture
def project(tmp_path: Path) -> Path:
    """The real build files around sources that compile in a moment, at an awkward path."""
    root = tmp_path / "a $project"
    shutil.copytree(ROOT / "build_support", root / "build_support")
    for name in _BUILD_FILES:
        shutil.copy(ROOT / name, root)
    for name, text in _TOY_FILES.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root
