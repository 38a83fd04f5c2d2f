"""The public functions of structured sparsity."""

import torch
from torch import Tensor

from hpc_ops.runtime.errors import bad_argument, check_choice
from hpc_ops.runtime.holders import planned_among
from hpc_ops.runtime.planner import without_config
from hpc_ops.runtime.routing import lowered
from hpc_ops.sparse.structured.conversion import compress_op, fault_op, prune_op, run
from hpc_ops.sparse.structured.epilogue import NAME
from hpc_ops.sparse.structured.planning import ALGORITHMS
from hpc_ops.sparse.structured.product import product
from hpc_ops.sparse.structured.selection import NO_FAULT
from hpc_ops.sparse.structured.tensor import CompressedTensor

METHODS = "rows", "tiles"


def _check_tensor(op: str, argument: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise bad_argument(op, argument, "be a tensor", type(value).__name__, TypeError)


def check_weight(op: str, weight: object) -> None:
    if not isinstance(weight, CompressedTensor):
        raise bad_argument(
            op, "weight", "come from sparse.compress", type(weight).__name__, TypeError
        )


def prune(weight: Tensor, pattern: str = "2:4", *, method: str = "rows") -> Tensor:
    """A dense copy of a matrix, or of a batch, with zeros for the smaller half of each group.

    Gradients reach the elements that are left.

    Args:
        weight: in a float dtype or int8.
        pattern: "2:4" keeps two of each four neighbours in a row. "1:2" is for TF32.
        method: "rows", or "tiles", which prunes 4 x 4 squares so that the transpose has the
            pattern too, and keeps the greatest sum of magnitudes that allows this.
    """
    _check_tensor("sparse.prune", "weight", weight)
    check_choice("sparse.prune", "method", method, METHODS)
    return run("sparse.prune", prune_op, weight, pattern, method == "tiles")


def is_pruned(weight: Tensor, pattern: str = "2:4") -> Tensor:
    """Whether `compress` would take it, as a boolean on its device."""
    _check_tensor("sparse.is_pruned", "weight", weight)
    return run("sparse.is_pruned", fault_op, weight.detach(), pattern) == NO_FAULT


def compress(weight: Tensor, pattern: str = "2:4", *, prune: bool = False) -> CompressedTensor:
    """Keeps the nonzeros of a pruned matrix, or of a batch, and their places.

    It waits for the GPU, to refuse a group with too many. With `prune` it keeps the largest of
    each group, and does not wait. Gradients reach the elements that are kept.
    """
    _check_tensor("sparse.compress", "weight", weight)
    values, metadata = run("sparse.compress", compress_op, weight, pattern, prune)
    return CompressedTensor(values, metadata, weight.shape[-2], weight.shape[-1])


def _split(factor: float | Tensor, rows: int) -> tuple[Tensor | None, float]:
    if not isinstance(factor, Tensor):
        return None, factor
    return factor.expand(rows) if factor.dim() == 0 else factor, 1.0


@planned_among(*ALGORITHMS)
def linear(
    input: Tensor,
    weight: CompressedTensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    alpha: float | Tensor = 1.0,
    beta: float | Tensor = 1.0,
    residual: Tensor | None = None,
    threshold: float = 0.0,
    upper_bound: float | None = None,
    gelu_scale: float = 1.0,
    out_dtype: torch.dtype | None = None,
    algorithm: str | None = None,
) -> Tensor:
    """activation(alpha * input @ weight.mT + bias + beta * residual), laid out as `linear`'s.

    fp32 runs on the sparse tensor cores only if the pattern is 1:2 and torch allows TF32.
    Otherwise it is a dense product in full precision.

    Args:
        input: [..., K], in the weight's dtype. Under a batch of weights, [B, M, K] or [M, K].
        weight: [N, K] or [B, N, K], from `compress`.
        bias: [N], or [B, N] for an output of [B, M, N], in any float dtype.
        activation: as in `hpc_ops.linear`.
        alpha: a number, or a tensor that is one number or is shaped as a bias.
        beta: likewise.
        residual: with the output's shape and dtype.
        threshold: "relu" gives 0 for whatever is not above it...
        upper_bound: ...and at most this.
        gelu_scale: multiplies the result of "gelu" or "gelu_tanh".
        out_dtype: the input's, or fp32. int8 gives fp32, and may give any float or int8.
        algorithm: a name from `hpc_ops.algorithms` or `hpc_ops.candidates`.
    """
    _check_tensor(NAME, "input", input)
    check_weight(NAME, weight)
    if algorithm is not None:
        check_choice(NAME, "algorithm", without_config(algorithm), ALGORITHMS)
    values, rows = weight.values, weight.rows
    if out_dtype is None:
        given = input.dtype
        input, values = lowered(input, values)
        out_dtype = torch.float32 if given == torch.int8 else input.dtype
        if residual is not None and residual.dtype == torch.float32 and _is_autocast(input):
            out_dtype = residual.dtype
    if values.dim() == 6 and input.dim() == 2:
        input = input.expand(values.shape[0], -1, -1)
    (alphas, alpha), (betas, beta) = _split(alpha, rows), _split(beta, rows)
    return run(
        NAME,
        product,
        *(input, values, weight.metadata, bias, residual, alphas, betas, rows, weight.columns),
        *(alpha, beta, activation, threshold, upper_bound, gelu_scale, out_dtype, algorithm),
    )


def _is_autocast(tensor: Tensor) -> bool:
    return not tensor.is_meta and torch.is_autocast_enabled(tensor.device.type)
