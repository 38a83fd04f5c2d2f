import torch
import torch.nn.functional as F

import hpc_ops
from tests.contract.case import HALVES, Call, Case


def stock_layer_norm(x, shape, weight, bias):
    """On CUDA, torch takes fp32 parameters only with an fp32 input."""
    if torch.is_autocast_enabled(x.device.type):
        return F.layer_norm(x, shape, weight, bias)
    return F.layer_norm(x.to(weight.dtype), shape, weight, bias).to(x.dtype)


def stock_rms_norm(x, shape, weight, eps):
    return F.rms_norm(x.to(weight.dtype), shape, weight, eps).to(x.dtype)


def stock_add_layer_norm(x, residual, weight, bias):
    total = x + residual
    return F.layer_norm(total, weight.shape, weight, bias), total


def stock_add_rms_norm(x, residual, weight, eps):
    total = x + residual
    return F.rms_norm(total, weight.shape, weight, eps), total


def layer_norm(name, *shape, dims=1, **options):
    row = shape[-dims:]

    def inputs(make):
        return Call(make(*shape) + 3, row, make(*row), make(*row))

    return Case(f"layer_norm_{name}", inputs, hpc_ops.layer_norm, F.layer_norm, **options)


def rms_norm(name, *shape, **options):
    def inputs(make):
        return Call(make(*shape), shape[-1:], make(shape[-1]), 1e-6)

    return Case(f"rms_norm_{name}", inputs, hpc_ops.rms_norm, F.rms_norm, **options)


def add_layer_norm(name, *shape, **options):
    def inputs(make):
        return Call(make(*shape), make(*shape), make(shape[-1]), make(shape[-1]))

    ours, stock = hpc_ops.add_layer_norm, stock_add_layer_norm
    return Case(f"add_layer_norm_{name}", inputs, ours, stock, **options)


def add_rms_norm(name, *shape, **options):
    def inputs(make):
        return Call(make(*shape), make(*shape), make(shape[-1]), 1e-6)

    ours, stock = hpc_ops.add_rms_norm, stock_add_rms_norm
    return Case(f"add_rms_norm_{name}", inputs, ours, stock, **options)


_BF16 = {"dtypes": (torch.bfloat16,), "large": True}
_FP32 = {"dtypes": (torch.float32,), "large": True}

CASES = [
    layer_norm("batched", 3, 11, 384, backend="inductor"),
    layer_norm("ragged_in_two_dims", 37, 7, 143, dims=2),
    rms_norm("batched", 2, 19, 1280),
    rms_norm("ragged_and_narrow", 131, 13),
    add_layer_norm("ragged", 21, 333),
    add_rms_norm("batched", 4, 9, 768, backend="inductor"),
    Case(
        "layer_norm_without_parameters",
        lambda make: Call(make(9, 200), (200,), eps=1e-2),
        hpc_ops.layer_norm,
        F.layer_norm,
    ),
    Case(
        "layer_norm_frozen_weight",
        lambda make: Call(make(9, 70), (70,), make(70).detach(), make(70)),
        hpc_ops.layer_norm,
        F.layer_norm,
        dtypes=(torch.float16,),
    ),
    Case(
        "layer_norm_fp32_parameters",
        lambda make: Call(
            make(23, 517), (517,), make(517, dtype=torch.float32), make(517, dtype=torch.float32)
        ),
        hpc_ops.layer_norm,
        stock_layer_norm,
        dtypes=HALVES,
    ),
    Case(
        "rms_norm_fp32_weight",
        lambda make: Call(make(23, 512), (512,), make(512, dtype=torch.float32), 1e-6),
        hpc_ops.rms_norm,
        stock_rms_norm,
        dtypes=HALVES,
        # Whether autocast widens RMSNorm depends on torch's version, which `stock` cannot follow.
        skip=("autocast",),
    ),
    # Enough rows that persistent blocks take several steps, the last one short.
    layer_norm("many_narrow_rows", 70001, 65, **_BF16),
    rms_norm("many_rows", 1500, 4096, **_BF16),
    add_layer_norm("many_rows", 3001, 1000, **_FP32),
    # Rows for a cluster, and for blocks all over the card.
    layer_norm("wide", 75, 65536, **_BF16),
    add_rms_norm("wide_and_ragged", 75, 50257, **_BF16),
    layer_norm("wide_and_ragged", 41, 100003, **_FP32),
    layer_norm("widest", 2, 2500003, **_FP32),
]
