"""The planners, and the index arithmetic that they prepare for the kernels."""

import itertools

import torch
from expecttest import assert_expected_inline
from hypothesis import given, settings
from hypothesis import strategies as st

from hpc_ops.elementwise import copying, mapping
from hpc_ops.elementwise.orders import dense_strides
from hpc_ops.elementwise.walks import Dim, dims_along, even_spacing, walk
from tests.contract import FLOATS
from tests.contract.planning import H100, assert_plans_fit
from tests.elementwise.layouts import shapes, views


def meta(*shape):
    return torch.empty(shape, device="meta", dtype=torch.bfloat16)


def placed(x):
    return tuple(x.shape), x.stride(), x.dtype, x.storage_offset() % 8 == 0


def test_chosen_plans():
    x = meta(4096, 4096)
    maps = {
        "dense": (x, x),
        "tiny": (x[0], x[0]),
        "fill": (x,),
        "bias": (x, x, x[0]),
        "small bias": (x[:8], x[:8], x[0]),
        "crosswise": (x, x, x.T),
        "odd crosswise": (meta(4095, 4095), x[1:, 1:].T),
    }
    copies = {
        "square": x.T,
        "few rows": meta(8, 4096).T,
        "small and odd": meta(301, 99).T,
        "odd": x[1:, 1:].T,
        "three channels": meta(64, 3, 50176).mT,
        "small matrices": meta(1 << 20, 4, 4).mT,
        "channels last to first": meta(1024, 1024, 3).transpose(0, 2),
        "heads": meta(8, 512, 32, 128).transpose(1, 2),
    }
    plans = {name: mapping.propose(H100, *map(placed, tensors)) for name, tensors in maps.items()}
    for name, source in copies.items():
        plans[name] = copying.propose(H100, placed(meta(*source.shape)), placed(source))
    lines = [f"{name}{next(proposed)}" for name, proposed in plans.items()]
    assert_expected_inline(
        "\n".join(lines),
        """\
dense: vectorized:256 (the tensors are dense and aligned)
tiny: naive:256 (each element can have a thread at once)
fill: vectorized:512 (the tensors are dense and aligned)
bias: strided:64x4 (it takes any strides)
small bias: strided:128x2 (it takes any strides)
crosswise: strided:64x4,turning 64 (an input runs across the output, so each warp turns a tile of it)
odd crosswise: strided:64x4 (it takes any strides, after a copy)
square: swizzled:128x128 (the rows are whole packs)
few rows: swizzled:64x64 (the rows are whole packs)
small and odd: padded:64x64 (the tiles are so few that the shortest kernel wins)
odd: swizzled:ragged 256x64 (it takes any size and alignment)
three channels: swizzled:ragged 3x2800 (it takes any size and alignment)
small matrices: swizzled:ragged 512x4x4 (it takes any size and alignment)
channels last to first: swizzled:via 201 (a short dimension must first be moved out of the way)
heads: strided:64x4 (there is no tile worth turning)""",
    )


@settings(max_examples=100)
@given(data=st.data(), shape=shapes(most_elements=1 << 30), dtype=st.sampled_from(FLOATS))
def test_plans_fit_every_card(data, shape, dtype):
    view = data.draw(views(shape, broadcast=True))
    source = view.shape, view.strides, dtype, view.offset == 0
    target = shape, dense_strides(shape, range(len(shape))), dtype, True
    assert_plans_fit(copying.planner, [(target, source)])
    assert_plans_fit(mapping.Map("cast").planner, [(target, source)])


@given(data=st.data(), shape=shapes(most_elements=500))
def test_walk_reaches_each_element_in_order(data, shape):
    view = data.draw(views(shape, broadcast=True))
    steps = walk(dims_along(range(len(shape)), shape, (*view[:2], torch.float32, True)), 4)
    expected = view.over(torch.arange(view.extent())).expand(shape).flatten() - view.offset
    for index, element in enumerate(expected.tolist()):
        offset = index * steps.step
        for wrap in steps.wraps[: steps.wrap_count]:
            index = index * wrap.reciprocal >> 64 + wrap.shift
            offset += index * wrap.jump
        assert offset == 4 * element


def test_reciprocals_divide_exactly():
    for size in itertools.chain(range(2, 1030), (2**31 - 1, 2**32, 2**32 + 1, 3**30)):
        wrap = walk([Dim(size, 1), Dim(2, 0)], 2).wraps[0]
        top = (2**63 - 1) // size * size
        for index in (size - 1, size, top - 1, top):
            assert index * wrap.reciprocal >> 64 + wrap.shift == index // size
        near = torch.arange(2048)
        assert torch.equal(near * wrap.near_reciprocal >> 21, near // min(size, 1024))


@given(sizes=st.lists(st.sampled_from([2, 3, 4, 6, 8, 16]), min_size=1, max_size=4))
def test_spacing_is_called_even_only_where_it_is(sizes):
    dims = [Dim(size, 100**place) for place, size in enumerate(sizes)]
    places = itertools.product(*(range(size) for size in reversed(sizes)))
    offsets = [sum(i * d.stride for i, d in zip(p[::-1], dims, strict=True)) for p in places]
    gaps = {offsets[i] - offsets[i - 4] for i in range(len(offsets)) if i % 16 >= 4}
    spacing = even_spacing(dims, 1, 4, 16)
    assert spacing == -1 or gaps <= {spacing}
