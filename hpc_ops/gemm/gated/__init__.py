"""`gated_linear`: the gate and up projections of a gated MLP, and their product."""

import torch
from torch import Tensor

from hpc_ops.gemm.gated.op import check_arguments, gated_product, reference
from hpc_ops.runtime.routing import public


def _stock(
    x: Tensor, gate_weight: Tensor, up_weight: Tensor | None = None, activation: str = "silu"
) -> Tensor:
    check_arguments(x, gate_weight, up_weight, activation)
    return reference(x, gate_weight, up_weight, activation, False, None)[0]


@public(_stock, algorithms=("composed", "fused"), specialists=("streamed",), autocast="lower")
def gated_linear(
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor | None = None,
    activation: str = "silu",
    *,
    algorithm: str | None = None,
) -> Tensor:
    """`activation(x @ gate_weight.T) * (x @ up_weight.T)`, for `x` [..., K] and weights [N, K].

    Without `up_weight`, the two are `gate_weight.chunk(2)`, and their gradients need no
    concatenation. `activation` is "silu", "gelu", "gelu_tanh", "relu" or "sigmoid".
    """
    keep = torch.is_grad_enabled() and (
        x.requires_grad
        or gate_weight.requires_grad
        or (up_weight is not None and up_weight.requires_grad)
    )
    return gated_product(x, gate_weight, up_weight, activation, keep, algorithm)[0]
