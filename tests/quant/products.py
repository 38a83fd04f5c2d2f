"""Runs a quantized product by each of some routes' plans, and compares the results."""

import torch

import hpc_ops
from hpc_ops import quant
from hpc_ops.quant import reference


def in_fp64(q):
    return reference.dequantize(q.data, q.scale, q.zero_point, q.block, q.shape[-1], torch.float64)


def results_of(algorithms, *args, every_config=False, **kwargs):
    """Each plan's name with its result. New memory holds a pattern, so a missed write shows."""
    plans = hpc_ops.candidates(quant.linear, *args, **kwargs)
    plans = [plan for plan in plans if plan.algorithm in algorithms]
    if not every_config:
        plans = {plan.algorithm: plan for plan in reversed(plans)}.values()
    assert plans
    for plan in plans:
        out = quant.linear(*args, **kwargs, algorithm=plan.name)
        data = out if isinstance(out, torch.Tensor) else out.data
        yield plan.name, data.clone()
        data.view(torch.uint8).fill_(0x7B)


def assert_all_equal(results, expected):
    for name, actual in results:
        torch.testing.assert_close(
            actual.double(), expected.double(), rtol=0, atol=0, msg=f"{name}: {{}}".format
        )
