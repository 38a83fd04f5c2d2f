"""Hands the kernel build to build_support. The package's metadata is in pyproject.toml."""

from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

from build_support.builder import build_library
from build_support.options import skip_reason


class BuildKernels(build_ext):
    def build_extension(self, ext: Extension) -> None:
        build_library(Path(self.get_ext_fullpath(ext.name)))


if reason := skip_reason():
    print(f"hpc_ops: packaging the reference path only, because {reason}")
    setup()
else:
    setup(
        ext_modules=[Extension("hpc_ops._C", sources=[], py_limited_api=True)],
        cmdclass={"build_ext": BuildKernels},
        options={"bdist_wheel": {"py_limited_api": "cp311"}},
    )
