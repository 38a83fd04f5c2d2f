"""Every plan of the thin kernels, on random shapes and layouts."""

import math
import random

import pytest
import torch

import hpc_ops
from hpc_ops.runtime.layout import round_up

pytestmark = pytest.mark.gpu


def thin_plans(*arguments, **keywords):
    plans = hpc_ops.candidates(hpc_ops.linear, *arguments, **keywords)
    return [plan.name for plan in plans if plan.algorithm in ("few_rows", "vector")]


def among_nans(values, draw, aligned):
    """The same matrix in either major order, with NaN before, between and after its lines."""
    transposed = draw.random() < 0.4
    lines, length = values.mT.shape if transposed else values.shape
    stride = round_up(length, 8) + 8 if aligned else length + draw.randrange(3)
    offset = 8 if aligned else draw.randrange(8)
    flat = values.new_full((offset + lines * stride + 8,), math.nan)
    matrix = flat.as_strided((lines, length), (stride, 1), offset)
    return (matrix.mT if transposed else matrix).copy_(values)


@pytest.mark.parametrize("aligned", [True, False], ids=["aligned", "unaligned"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_whole_numbers_are_exact_whatever_lies_beside_them(device, dtype, aligned):
    draw, runs = random.Random(0), 0
    for _ in range(40):
        tokens, rows, k = (round(top ** draw.random()) for top in (256, 3000, 20000))
        m, n = draw.sample([tokens, rows], 2)
        x, weight, residual, bias = (
            torch.randint(-2, 3, shape, device=device).double()
            for shape in ((m, k), (n, k), (m, n), (n,))
        )
        total, keywords = x @ weight.T, {}
        if draw.random() < 0.7:
            total, keywords = total + bias, {"bias": bias.to(dtype)}
        if draw.random() < 0.5:
            total = (total + residual).relu()
            keywords.update(residual=among_nans(residual.to(dtype), draw, False), activation="relu")
        factors = [among_nans(factor.to(dtype), draw, aligned) for factor in (x, weight)]
        for name in thin_plans(*factors, **keywords):
            out = hpc_ops.linear(*factors, **keywords, algorithm=name)
            assert torch.equal(out, total.to(dtype)), (name, m, n, k)
            runs += 1
    assert runs > 100


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("fill", [torch.randn, torch.rand], ids=["normal", "positive"])
@pytest.mark.parametrize(
    "size", [(1, 4096, 4096), (1, 9000, 16384), (7, 1500, 1000), (3000, 2, 300), (16, 40, 100_000)]
)
def test_fp32_is_within_twice_the_error_of_cublas(device, size, fill, transposed):
    m, n, k = size
    x = fill(m, k, device=device)
    weight = fill(k, n, device=device).T if transposed else fill(n, k, device=device)
    exact = x.double() @ weight.double().T
    allowed = 2 * (x @ weight.T - exact).norm()
    names = thin_plans(x, weight)
    errors = {name: (hpc_ops.linear(x, weight, algorithm=name) - exact).norm() for name in names}
    assert names
    assert {name: float(e / allowed) for name, e in errors.items() if e > allowed} == {}


def test_a_weight_may_come_from_the_kernel_just_before(device):
    x = torch.randint(-1, 2, (8, 2048), device=device).half()
    tall = torch.randint(-1, 2, (4096, 8), device=device).half()
    flats = [torch.randint(-1, 2, (2048, 8), device=device).half() for _ in range(8)]
    expected = [(x.double() @ flat.double() @ tall.double().T).half() for flat in flats]
    for name in thin_plans(x, tall @ flats[0].T):
        # The host gets ahead, so that each kernel starts while the one before it runs.
        torch.cuda._sleep(10**7)
        outs = [hpc_ops.linear(x, hpc_ops.linear(tall, flat), algorithm=name) for flat in flats]
        assert all(map(torch.equal, outs, expected)), name


def test_rows_may_lie_further_apart_than_32_bits_reach(device):
    flat = torch.empty(2**31 + 512, device=device, dtype=torch.bfloat16)
    x = flat.as_strided((3, 264), (2**30, 1)).copy_(torch.randint(-2, 3, (3, 264)))
    weight = torch.randint(-2, 3, (40, 264), device=device).bfloat16()
    for left, right in ((x, weight), (weight, x), (x, x[:2])):
        expected = (left.double() @ right.double().T).bfloat16()
        for name in thin_plans(left, right):
            assert torch.equal(hpc_ops.linear(left, right, algorithm=name), expected), name
