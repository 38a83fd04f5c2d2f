"""The checks that every op must pass. A family lists `CASES` in tests/<family>/cases.py."""

from tests.contract.case import FLOATS, HALVES, Call, Case, Make

__all__ = ["FLOATS", "HALVES", "Call", "Case", "Make"]
