"""`python -m build_support`: builds the kernels in place, without installing the package."""

from build_support import ROOT
from build_support.builder import build_library
from build_support.options import skip_reason
from build_support.recipe import LIBRARY

if reason := skip_reason():
    print(f"hpc_ops: not building the kernels, because {reason}")
else:
    build_library(ROOT / "hpc_ops" / LIBRARY.name)
