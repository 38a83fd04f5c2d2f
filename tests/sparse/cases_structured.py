import torch
import torch.nn.functional as F

from hpc_ops import sparse
from tests.contract import Call, Case

BF16 = (torch.bfloat16,)
VALUES_ONLY = ("layouts", "memory", "opcheck", "autocast", "graph", "stream", "determinism")


def stock_prune(weight):
    groups = F.pad(weight.detach(), (0, -weight.shape[-1] % 4)).unflatten(-1, (-1, 4))
    ranks = groups.abs().argsort(dim=-1, descending=True, stable=True).argsort(-1)
    return torch.where((ranks < 2).flatten(-2)[..., : weight.shape[-1]], weight, 0)


def prune(weight):
    pruned = sparse.prune(weight)
    return pruned, sparse.is_pruned(pruned), sparse.is_pruned(weight)


def stock_prune_and_check(weight):
    pruned = stock_prune(weight)
    return pruned, (pruned == pruned).all(), (pruned == weight).all()


def round_trip(weight):
    return sparse.compress(weight, prune=True).to_dense()


def linear(x, weight, bias=None, **options):
    return sparse.linear(x, sparse.compress(weight, prune=True), bias, **options)


def stock_linear(x, weight, bias=None, *, alpha=1.0, beta=1.0, residual=None, **options):
    def spread(term):
        return term.unsqueeze(-2) if isinstance(term, torch.Tensor) and x.dim() > 1 else term

    total = spread(alpha) * (x @ stock_prune(weight).mT)
    if bias is not None:
        total = total + spread(bias).to(total.dtype)
    if residual is not None:
        total = total + spread(beta) * residual
    return options.get("gelu_scale", 1) * F.gelu(total) if "activation" in options else total


def with_everything(make):
    terms = {"alpha": make(40), "beta": make(2, 40), "residual": make(2, 9, 40)}
    x, weight = make(2, 9, 64), make(2, 40, 64) / 8
    return Call(x, weight, make(2, 40), **terms, activation="gelu", gelu_scale=1.5)


CASES = [
    Case("prune", lambda make: Call(make(2, 9, 70)), prune, stock_prune_and_check),
    Case("compress", lambda make: Call(make(70, 136)), round_trip, stock_prune),
    Case(
        "structured_linear",
        lambda make: Call(make(3, 7, 72), make(50, 72), make(50)),
        linear,
        stock_linear,
    ),
    Case(
        "structured_linear_epilogue",
        with_everything,
        linear,
        stock_linear,
        skip=("layouts", "autocast"),  # Stock's elementwise terms would not be cast.
    ),
    Case(
        "structured_linear_vector",
        lambda make: Call(make(37), make(5, 37), alpha=0.5, residual=make(5), beta=2.0),
        linear,
        stock_linear,
        dtypes=BF16,
        skip=VALUES_ONLY,
    ),
    Case(
        "structured_linear_large",
        lambda make: Call(make(1100, 2056), make(2312, 2056), make(2312)),
        linear,
        stock_linear,
        dtypes=BF16,
        large=True,
    ),
]
