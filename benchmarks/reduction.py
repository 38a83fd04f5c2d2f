"""Row reductions: LayerNorm and RMSNorm."""

from collections.abc import Callable
from functools import partial

import torch.nn.functional as F
from torch import Tensor

import hpc_ops
from benchmarks.runner.case import DTYPES, PASSES, Case, Function, liger, randn

EPS = 1e-5
_PARAMETERS = {"rms_norm": 1, "layer_norm": 2}
# In Liger's RMSNorm, False stops the backward pass from overwriting the upstream gradient.
_LIGER = {
    "rms_norm": liger("rms_norm", "LigerRMSNormFunction", EPS, 0.0, "llama", False),
    "layer_norm": liger("layer_norm", "LigerLayerNormFunction", EPS),
    "add_rms_norm": liger(
        "fused_add_rms_norm", "LigerFusedAddRMSNormFunction", EPS, 0.0, "llama", False
    ),
}
_LIGER_MAX_WIDTH = 65536


def _liger(op: str, width: int) -> dict[str, Function]:
    return _LIGER.get(op, {}) if width <= _LIGER_MAX_WIDTH else {}


def _over_rows(op: Callable[..., Tensor], width: int) -> Function:
    return lambda x, *parameters: op(x, (width,), *parameters, EPS)


def norm(
    op: str,
    rows: int,
    width: int,
    target: float | None = None,
    dtype: str = "bf16",
    backward: bool = False,
) -> Case:
    return Case(
        f"{op} {PASSES[backward]} {dtype} {rows}x{width}",
        randn(dtype, (rows, width), *[(width,)] * _PARAMETERS[op], grad=backward),
        _over_rows(getattr(hpc_ops, op), width),
        _over_rows(getattr(F, op), width),
        _liger(op, width),
        target=target,
        backward=backward,
    )


def add_norm(op: str, rows: int, width: int, backward: bool) -> Case:
    normalize = _over_rows(getattr(F, op), width)

    def stock(x: Tensor, residual: Tensor, *parameters: Tensor) -> tuple[Tensor, Tensor]:
        total = x + residual
        return normalize(total, *parameters), total

    return Case(
        f"add_{op} {PASSES[backward]} bf16 {rows}x{width}",
        randn("bf16", (rows, width), (rows, width), *[(width,)] * _PARAMETERS[op], grad=backward),
        partial(getattr(hpc_ops, f"add_{op}"), eps=EPS),
        stock,
        _liger(f"add_{op}", width),
        backward=backward,
        # The backward pass reads the sum alone, and both inputs share one gradient.
        nbytes=(8 if backward else 4) * rows * width * DTYPES["bf16"].itemsize,
    )


CASES = [
    norm("rms_norm", 524288, 128, 1),
    norm("rms_norm", 16384, 4096, 1),
    norm("rms_norm", 4096, 16384, 1),
    norm("rms_norm", 64, 4096, 1),
    norm("layer_norm", 524288, 128, 1),
    norm("layer_norm", 16384, 4096, 1),
    norm("layer_norm", 4096, 16384, 1.03),
    norm("layer_norm", 64, 4096, 1),
    norm("rms_norm", 524288, 128, 1.5, backward=True),
    norm("rms_norm", 16384, 4096, 1.1, backward=True),
    norm("rms_norm", 4096, 16384, 1.1, backward=True),
    norm("layer_norm", 524288, 128, 1.25, backward=True),
    norm("layer_norm", 16384, 4096, 1.3, backward=True),
    norm("layer_norm", 4096, 16384, 1.6, backward=True),
]

_WIDTHS = (64, 65, 384, 768, 1001, 2048, 5120, 8191, 32768, 131072, 262144)
_UNTUNED_SHAPES = [
    *(((1 << 26) // width, width, "bf16") for width in _WIDTHS),
    (1, 4096, "bf16"),
    (512, 768, "bf16"),
    (4096, 384, "bf16"),
    (8192, 768, "bf16"),
    (8, 131072, "bf16"),
    (16384, 4096, "fp16"),
    (8192, 4096, "fp32"),
]

UNTUNED = [
    case
    for backward in PASSES
    for op in _PARAMETERS
    for case in (
        *(norm(op, rows, width, None, dtype, backward) for rows, width, dtype in _UNTUNED_SHAPES),
        add_norm(op, 65536, 768, backward),
        add_norm(op, 16384, 4096, backward),
    )
]
