"""Finds every family's cases, and turns them into parameters named family-case-dtype."""

import importlib
from pathlib import Path

import pytest
import torch

_DTYPE_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}
_CHECKS_OF_LARGE_CASES = ("values", "plans", "portable")
_CHECKS_IN_EVERY_DTYPE = ("values", "plans")

FAMILIES = {}
for path in sorted(Path(__file__).parents[1].glob("*/cases*.py")):
    module = importlib.import_module(f"tests.{path.parent.name}.{path.stem}")
    FAMILIES.setdefault(path.parent.name, []).extend(module.CASES)


def for_each_case(check):
    """Parametrizes a test by the `case` and `dtype` that the check applies to."""
    parameters = []
    for family, cases in FAMILIES.items():
        for case in _cases_for(check, cases):
            for dtype in case.dtypes if check in _CHECKS_IN_EVERY_DTYPE else case.dtypes[:1]:
                name = f"{family}-{case.name}-{_DTYPE_NAMES.get(dtype, dtype)}"
                marks = [pytest.mark.gpu] if case.large else []
                parameters.append(pytest.param(case, dtype, id=name, marks=marks))
    return pytest.mark.parametrize(("case", "dtype"), parameters)


def _cases_for(check, cases):
    cases = [case for case in cases if check not in case.skip]
    if check not in _CHECKS_OF_LARGE_CASES:
        cases = [case for case in cases if not case.large]
    if check == "compile":
        first = {case.ours: case for case in reversed(cases)}
        cases = [case for case in cases if case.backend or first[case.ours] is case]
    return cases
