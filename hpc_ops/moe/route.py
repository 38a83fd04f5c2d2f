"""`moe_route`: each token's experts and their weights, in one kernel."""

from collections.abc import Iterator
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.errors import bad_argument, check_choice, check_dtype, check_shape
from hpc_ops.runtime.layout import DTYPE_CODES, as_rows
from hpc_ops.runtime.library import launch
from hpc_ops.runtime.op import Gradient, Op
from hpc_ops.runtime.planner import Planner
from hpc_ops.runtime.plans import Plan
from hpc_ops.runtime.routing import FLOAT_DTYPES, public
from hpc_ops.selection.planning import planner as topk_planner
from hpc_ops.selection.top_k import launch_topk, stable_topk

Score = Literal["softmax", "sigmoid"]

_SCORES = ("softmax", "sigmoid")


def _propose(card: Card, tokens: int, experts: int, k: int, itemsize: int) -> Iterator[Plan]:
    """The fused kernel selects as topk's `warp` does, and ranks where that does."""
    rivals = topk_planner.propose(card, tokens, experts, k, itemsize, experts, True)
    ranked = {plan.algorithm == "warp": plan for plan in rivals if plan.algorithm != "thread"}
    for fused, plan in ranked.items():
        if fused:
            yield Plan("fused", "a token's logits fit one warp", shared_bytes=plan.shared_bytes)
        else:
            yield Plan("topk", "a block selects among many experts, or for a large k")


planner = Planner("moe_route", _propose)


def _check(logits: Tensor, k: int, score: str) -> None:
    check_choice("moe_route", "score", score, _SCORES)
    if logits.dim() == 0:
        raise bad_argument("moe_route", "logits", "have shape [..., experts]", [])
    if type(k) is not int and not isinstance(k, torch.SymInt):
        raise bad_argument("moe_route", "k", "be an int", type(k).__name__, TypeError)
    if k < 1 or k > logits.shape[-1]:
        raise bad_argument("moe_route", "k", f"be in the range [1, {logits.shape[-1]}]", k)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _weights(logits: Tensor, ids: Tensor, score: str, renormalize: bool) -> Tensor:
    if score == "softmax" and not renormalize:
        return logits.softmax(-1).gather(-1, ids)
    chosen = logits.gather(-1, ids)
    if not renormalize:
        return chosen.sigmoid()
    # In logarithms, so that scores too small for the dtype still have a ratio.
    return (chosen if score == "softmax" else F.logsigmoid(chosen)).softmax(-1)


def _reference(
    logits: Tensor, k: int, score: str, renormalize: bool, _: str | None = None
) -> tuple[Tensor, Tensor]:
    ids = stable_topk(logits.detach(), k, -1, True)[1]
    return _weights(_widened(logits), ids, score, renormalize).to(logits.dtype), ids


def _outputs(logits: Tensor, k: int, score: str, *_: Any) -> tuple[Tensor, Tensor]:
    _check(logits, k, score)
    check_dtype("moe_route", "logits", logits, *FLOAT_DTYPES)
    shape = (*logits.shape[:-1], k)
    return logits.new_empty(size=shape), logits.new_empty(size=shape, dtype=torch.int64)


def _routing(logits: Tensor, k: int, score: str, renormalize: bool) -> tuple[Any, ...]:
    """The fields of `Routing` in csrc/moe/route.h."""
    experts = logits.shape[-1]
    rows, tokens = as_rows(logits, 1, experts), logits.numel() // experts
    return rows, DTYPE_CODES[logits.dtype], tokens, experts, k, score == "sigmoid", renormalize


def _kernel(
    outputs: tuple[Tensor, Tensor],
    logits: Tensor,
    k: int,
    score: str,
    renormalize: bool,
    algorithm: str | None,
) -> None:
    device, routing = logits.get_device(), _routing(logits, k, score, renormalize)
    if planner(device, algorithm, *routing[2:5], logits.itemsize).algorithm == "fused":
        launch("moe_route", device, routing, *outputs)
    else:
        launch_topk(outputs, logits, k, -1, True, True, None)
        launch("moe_weigh", device, routing, *outputs)


def _backward_outputs(logits: Tensor, ids: Tensor, grad: Tensor, score: str, _: bool) -> Tensor:
    _check(logits, ids.shape[-1], score)
    check_dtype("moe_route_backward", "logits", logits, *FLOAT_DTYPES)
    check_dtype("moe_route_backward", "expert_ids", ids, torch.int64)
    check_dtype("moe_route_backward", "grad_weights", grad, logits.dtype)
    check_shape("moe_route_backward", "expert_ids", ids, (*logits.shape[:-1], ids.shape[-1]))
    check_shape("moe_route_backward", "grad_weights", grad, ids.shape)
    return logits.new_empty(size=logits.shape)


def _backward_kernel(
    grad_logits: Tensor, logits: Tensor, ids: Tensor, grad: Tensor, score: str, renormalize: bool
) -> None:
    k = ids.shape[-1]
    fields = _routing(logits, k, score, renormalize), as_rows(grad, 1, k), as_rows(ids, 1, k)
    launch("moe_route_backward", logits.get_device(), *fields, grad_logits)


def _backward_reference(
    logits: Tensor, ids: Tensor, grad: Tensor, score: str, renormalize: bool
) -> Tensor:
    wide = _widened(logits)
    weights = _weights(wide, ids, score, renormalize)
    if renormalize:
        # As in the kernel: a constant has no effect, and would only cancel inexactly.
        grad = _widened(grad) - grad[..., :1]
    # The gradients of the chosen scores' logarithms.
    chosen = weights * grad
    total = chosen.sum(-1, keepdim=True)
    if renormalize:
        chosen = chosen - weights * total
    if score == "sigmoid":
        chosen = chosen * (-wide.gather(-1, ids)).sigmoid()
    grad_logits = torch.zeros_like(wide).scatter(-1, ids, chosen)
    if score == "softmax" and not renormalize:
        grad_logits = grad_logits - wide.softmax(-1) * total
    return grad_logits.to(logits.dtype)


_route_backward = Op(
    "moe_route_backward(Tensor logits, Tensor expert_ids, Tensor grad_weights, str score,"
    " bool renormalize) -> Tensor",
    outputs=_backward_outputs,
    kernel=_backward_kernel,
    reference=_backward_reference,
)


def _save(ctx: Any, inputs: Any, output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(inputs[0], output[1])
    ctx.options = inputs[2:4]


def _backward(ctx: Any, grad: Tensor, _: Tensor | None) -> tuple[Tensor | None, ...]:
    grad_logits = _route_backward.in_backward(*ctx.saved_tensors, grad, *ctx.options)
    return grad_logits, None, None, None, None


_route = Op(
    "moe_route(Tensor logits, SymInt k, str score, bool renormalize, str? algorithm)"
    " -> (Tensor, Tensor)",
    outputs=_outputs,
    kernel=_kernel,
    reference=_reference,
    gradient=Gradient(_save, _backward),
)


def _stock(
    logits: Tensor, k: int, *, score: Score = "softmax", renormalize: bool = True
) -> tuple[Tensor, Tensor]:
    _check(logits, k, score)
    if not logits.is_floating_point():
        raise bad_argument("moe_route", "logits", "have a floating-point dtype", logits.dtype)
    return _reference(logits, k, score, renormalize)


@public(_stock, algorithms=("topk", "fused"))
def moe_route(
    logits: Tensor,
    k: int,
    *,
    score: Score = "softmax",
    renormalize: bool = True,
    algorithm: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Each token's `k` best experts, as `(weights, expert_ids)`, both of shape [..., k].

    `logits` is [..., experts]. A weight is the expert's score, the softmax or sigmoid of the
    logits, divided by the sum of the `k` scores if `renormalize`. It is computed in fp32 and has
    the logits' dtype. The ids are int64, distinct and valid whatever the logits: best first, NaN
    above infinity, and the lower id first among equal logits.
    """
    return _route(logits, k, score, bool(renormalize), algorithm)
