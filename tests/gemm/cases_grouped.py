"""Groups of awkward sizes: empty, odd, longer than a tile, and with a tail that none reaches."""

from itertools import accumulate, pairwise

import torch

import hpc_ops
from tests.contract import FLOATS, Call, Case

SIZES = (3, 0, 70, 1, 300, 0, 16)
TAIL = 10
FORMS = ("rows", "columns", "depth")


def _summed_in_fp32(a, b):
    """With the value that cuBLAS sums in the tensor cores, which torch cannot differentiate."""
    wide = a.float() @ b.float()
    if not (a.is_cuda and a.numel() and b.numel()):
        return wide
    return torch.mm(a.detach(), b.detach(), torch.float32) + (wide - wide.detach())


def stock_grouped_mm(mat_a, mat_b, *, offs=None, bias=None, out_dtype=None):
    """torch's own function refuses most of these strides, and every bias."""

    def product(a, b, addend=None):
        out = a @ b if out_dtype is None or a.dtype == torch.float64 else _summed_in_fp32(a, b)
        return out if addend is None else out + addend.to(out.dtype)

    if offs is None:
        return product(mat_a, mat_b, bias)
    if mat_a.dim() == 3:
        bias = bias if bias is None else bias.mT
        return stock_grouped_mm(
            mat_b.mT, mat_a.mT, offs=offs, bias=bias, out_dtype=out_dtype
        ).mT.contiguous()
    total = mat_a.shape[mat_b.dim() == 2]
    ends = [*accumulate((min(end, total) for end in offs.tolist()), max, initial=0)]
    spans = [slice(*pair) for pair in pairwise(ends)]
    if mat_b.dim() == 2:
        out = torch.stack([product(mat_a[:, span], mat_b[span]) for span in spans])
        return out if bias is None else out + bias.to(out.dtype)
    width = mat_b.shape[-1]
    biases = [None] * len(spans) if bias is None else bias.reshape(-1, width).expand(len(spans), -1)
    parts = [*map(product, (mat_a[span] for span in spans), mat_b, biases)]
    return torch.cat([*parts, parts[0].new_zeros(total - ends[-1], width)])


def offsets(sizes, device):
    return torch.tensor([*accumulate(sizes)], dtype=torch.int32, device=device)


def factor_shapes(form, groups, total, side, other):
    return {
        "rows": ((total, other), (groups, other, side)),
        "columns": ((groups, side, other), (other, total)),
        "depth": ((side, total), (total, other)),
    }[form]


def factors(form, sizes=SIZES, tail=TAIL, side=136, other=72, *, flip=(), bias=None, **options):
    """The factors whose positions are in `flip` are column-major. `bias` is a shape."""

    def inputs(make):
        shapes = factor_shapes(form, len(sizes), sum(sizes) + tail, side, other)
        a, b = (
            make(*shape[:-2], shape[-1], shape[-2]).mT if position in flip else make(*shape)
            for position, shape in enumerate(shapes)
        )
        addend = {} if bias is None else {"bias": make(*bias)}
        return Call(a, b, offs=offsets(sizes, make.device), **addend, **options)

    return inputs


def case(name, inputs, dtypes=(torch.bfloat16,), **options):
    return Case(
        f"grouped_mm_{name}", inputs, hpc_ops.grouped_mm, stock_grouped_mm, dtypes=dtypes, **options
    )


CASES = [
    case("rows", factors("rows", flip=(1,), bias=(len(SIZES), 136)), FLOATS),
    case("columns", factors("columns", bias=(len(SIZES), 136, 1))),
    case("depth", factors("depth", flip=(0,)), FLOATS),
    case("unaligned", factors("rows", tail=1, side=37, other=51, bias=(37,))),
    case("to_fp32", factors("rows", out_dtype=torch.float32), skip=["autocast"]),  # stock casts.
    case("batches", lambda make: Call(make(3, 17, 40), make(3, 40, 24), bias=make(3, 1, 24))),
]
