"""The general Hopper kernel in every tiling, and the copy that aligns its operands.

The factors are small whole numbers, so that every sum is exact in any order.
"""

import itertools
import random

import pytest
import torch

import hpc_ops
from hpc_ops.gemm.operands import describe, repacked
from hpc_ops.gemm.problem import Product, Size
from hpc_ops.gemm.routes.dense import DenseLaunch
from hpc_ops.gemm.routes.dense.tilings import TILES, grids, split, unsplit
from hpc_ops.runtime import cards

pytestmark = pytest.mark.gpu
MARGIN, UNTOUCHED = 64, 0.5


@pytest.fixture
def hopper():
    card = cards.card(torch.cuda.current_device())
    if not card.is_hopper:
        pytest.skip("the kernel is for Hopper")
    return card


def whole(*shape, dtype=torch.bfloat16):
    return torch.randint(-2, 3, shape, device="cuda").to(dtype)


def in_either_order(draw, batch, rows, columns, dtype):
    if draw.random() < 0.5:
        return whole(batch, rows, columns, dtype=dtype)
    return whole(batch, columns, rows, dtype=dtype).mT


def operand_of(tensor, **options):
    return describe(tensor.shape, tensor.stride(), True, tensor.shape, **options)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("tile", TILES, ids=str)
def test_a_tile_stores_each_sum_and_nothing_else(hopper, tile, dtype):
    # On so few multiprocessors, small products take several waves.
    card = hopper._replace(resident_clusters=(14, 7))
    draw = random.Random(sum(tile))
    widths = (5, 0), (2 * tile[1] - 7, 8), (616, 0), (613, 0), (610, 8)
    for (n, overlap), fused, k in itertools.product(widths, (False, True), (70, 1100)):
        batch, m, n, k = size = Size(2, draw.choice((7, 200, 330)), n, k)
        x, weight = (in_either_order(draw, batch, rows, k, dtype) for rows in (m, n))
        exact = x.float() @ weight.mT.float()
        memory = x.new_full((2, (batch * m * n + 7) // 8 * 8 + 2 * MARGIN), UNTOUCHED)
        out, kept = (row[MARGIN:][: batch * m * n].view(batch, m, n) for row in memory)
        product = Product(out, None, x, weight, None, None, 1.0, 1.0, None)
        operands = operand_of(x), operand_of(weight), None
        expected = [exact.to(dtype)]
        if fused:
            bias, residual = whole(n, dtype=dtype), whole(batch, m, n, dtype=dtype)
            product = Product(out, kept, x, weight, bias, residual, 2.0, -3.0, "relu")
            operands = *operands[:2], operand_of(residual, transposable=False)
            total = (2 * exact + bias - 3 * residual).to(dtype)
            expected = [total.relu(), total]
        for grid in grids(card, size, overlap):
            if grid[:2] != tile:
                continue
            for tiling in filter(None, (unsplit(grid, size), split(grid, size, 0.5, 0.5))):
                memory.fill_(UNTOUCHED)
                DenseLaunch(size, *operands, tiling, overlap, True).run(x.get_device(), product)
                assert all(map(torch.equal, (out, kept), expected)), (size, tiling)
                assert (memory != UNTOUCHED).sum() == len(expected) * out.numel(), (size, tiling)


def test_split_sums_replay_on_two_streams_that_compete_for_the_card(hopper):
    x, weight = whole(2, 700, 8192), whole(904, 8192)
    plans = hpc_ops.candidates(hpc_ops.linear, x[0], weight)
    name = next(p.name for p in plans if p.algorithm == "wgmma" and "split" in p.name)
    hpc_ops.linear(x[0], weight, algorithm=name)
    graphs, outs = [torch.cuda.CUDAGraph() for _ in x], []
    for graph, rows in zip(graphs, x, strict=True):
        with torch.cuda.graph(graph):
            outs.append([hpc_ops.linear(rows, weight, algorithm=name) for _ in range(8)])
    streams = [torch.cuda.Stream() for _ in graphs]
    for _ in range(5):
        x.copy_(whole(*x.shape))
        torch.cuda.synchronize()
        for graph, stream in zip(graphs, streams, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
        torch.cuda.synchronize()
        for results, expected in zip(outs, (x.float() @ weight.T.float()).bfloat16(), strict=True):
            assert all(torch.equal(out, expected) for out in results)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 5, 33), (2, 131, 517), (1, 2, 9001)], ids=str)
def test_one_launch_copies_operands_of_any_strides_and_pads_them(shape, order):
    def scattered(dtype, step):
        *outer, inner = (shape[axis] for axis in order)
        memory = torch.randint(1, 100, (*outer, step * inner + 1), device="cuda").to(dtype)
        return memory[..., 1::step].permute([order.index(axis) for axis in range(3)])

    sizes = shape, (1, shape[0] * shape[1], shape[2])
    for size, step, transposable in itertools.product(sizes, (1, 2), (False, True)):
        tensors = [scattered(dtype, step) for dtype in (torch.uint8, torch.half, torch.float32)]
        operands = [
            describe(shape, t.stride(), False, size, itemsize=t.itemsize, transposable=transposable)
            for t in tensors
        ]
        copies = repacked(torch.cuda.current_device(), *zip(tensors, operands, strict=True))
        for tensor, operand, copy in zip(tensors, operands, copies, strict=True):
            stride, batch_stride, row_major = operand.layout
            seen = copy.as_strided(
                size, (batch_stride, *((stride, 1) if row_major else (1, stride)))
            )
            assert torch.equal(seen, tensor.reshape(size))
            assert copy.count_nonzero() == tensor.numel()
