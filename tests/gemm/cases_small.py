"""Batches of small matrices."""

import torch

import hpc_ops
from tests.contract import Call, Case

CASES = [
    Case(
        "small_bmm_tiny",
        lambda make: Call(make(301, 3, 2), make(301, 2, 5)),
        hpc_ops.bmm,
        torch.bmm,
    ),
    Case(
        "small_baddbmm_broadcast",
        lambda make: Call(make(37, 1, 24), make(37, 17, 40), make(37, 40, 24), alpha=0.5, beta=2),
        hpc_ops.baddbmm,
        torch.baddbmm,
    ),
]
