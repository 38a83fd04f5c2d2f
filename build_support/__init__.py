"""Builds `hpc_ops._C` from csrc/. Not installed with the package; see docs/building.md."""

from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# Relative to ROOT, as is every project path in a compile command, so a checkout can be moved.
BUILD_DIR = Path("build/kernels")


class BuildError(SystemExit):
    """A problem that the user can fix: ends the build with its message and no traceback."""

    def __init__(self, message: str) -> None:
        super().__init__(f"hpc_ops: error: {message}")
