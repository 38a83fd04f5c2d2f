"""Random strided views, for property tests."""

from typing import NamedTuple

import torch
from hypothesis import strategies as st

SIZES = st.sampled_from([1, 2, 3, 4, 7, 8, 9, 16, 24, 32, 33, 64, 72, 96, 1023, 1025])


class View(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    def over(self, buffer):
        return buffer.as_strided(self.shape, self.strides, self.offset)

    def extent(self):
        pairs = zip(self.shape, self.strides, strict=True)
        return self.offset + 1 + sum((size - 1) * stride for size, stride in pairs)

    def random(self, device, dtype):
        return self.over(torch.randn(self.extent(), device=device).to(dtype))


@st.composite
def shapes(draw, most_elements=50000):
    shape = []
    for size in draw(st.lists(SIZES, min_size=1, max_size=5)):
        if size <= most_elements:
            shape.append(size)
            most_elements //= size
    return tuple(shape)


@st.composite
def views(draw, shape, broadcast=False):
    """Permuted, sliced, stepped and offset; with `broadcast`, expanded or of size 1 as well."""
    shape, strides = list(shape), [0] * len(shape)
    span = draw(st.sampled_from([1, 1, 1, 2]))
    for dim in reversed(draw(st.permutations(range(len(shape))))):
        if broadcast and draw(st.integers(0, 3)) == 3:
            shape[dim] = draw(st.sampled_from([1, shape[dim]]))
        else:
            strides[dim] = span
            span *= shape[dim] + draw(st.sampled_from([0, 0, 1, 8]))
    return View(tuple(shape), tuple(strides), draw(st.sampled_from([0, 0, 1, 2, 3, 4, 5, 6, 7])))
