"""Products with a 2:4 weight, against the dense layer and cuSPARSELt's best algorithm."""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.runner.case import DTYPES, Args, Case
from hpc_ops import sparse


@cache
def _best_algorithm(m: int, n: int, k: int, dtype: torch.dtype) -> dict[str, Any]:
    x, dense = (torch.randn(rows, k, dtype=dtype, device="cuda") for rows in (m, n))
    search = torch._C._cusparselt.mm_search  # type: ignore[attr-defined]
    found = search(torch._cslt_compress(sparse.prune(dense)), x.T, None, None, None, False)
    return dict(zip(("alg_id", "split_k", "split_k_mode"), found, strict=False))


def _cusparselt(x: Tensor, dense: Tensor, values: Tensor, metadata: Tensor, own: Tensor) -> Tensor:
    """Its result is transposed in memory, which is the faster way for it."""
    return torch._cslt_sparse_mm(own, x.T, **_best_algorithm(len(x), *dense.shape, x.dtype)).T


def _ours(x: Tensor, dense: Tensor, values: Tensor, metadata: Tensor, _: Tensor) -> Tensor:
    return sparse.linear(x, sparse.CompressedTensor(values, metadata, *dense.shape))


def product(m: int, n: int, k: int, dtype: str = "bf16", **options: Any) -> Case:
    def inputs() -> Args:
        x = torch.randn(m, k, dtype=DTYPES[dtype])
        dense = sparse.prune(torch.randn(n, k, dtype=x.dtype))
        weight = sparse.compress(dense)
        theirs = torch._cslt_compress(dense) if x.is_cuda else dense
        return x, dense, weight.values, weight.metadata, theirs

    weight_bytes = n * k * 9 // 8
    return Case(
        f"2:4 {dtype} M{m} N{n} K{k}",
        inputs,
        _ours,
        lambda x, dense, *_: F.linear(x, dense),
        peers={"cusparselt(best algorithm)": _cusparselt},
        flops=2 * m * n * k,
        nbytes=weight_bytes + 2 * m * (n + k),
        peak_scale=2,
        # Each rival reads only its own weight, and those must not fit in L2 together.
        copies=min(2 + 10**8 // weight_bytes, 16),
        **options,
    )


CASES = [
    product(8192, 8192, 8192, target=1.1),
    product(4096, 4096, 4096, target=1.1),
    product(16, 14336, 4096, target=1.9),
]

UNTUNED = [
    product(48, 4864, 896),
    product(304, 11008, 4096, "fp16"),
    product(16384, 2048, 768),
    product(2048, 9216, 2304),
]
