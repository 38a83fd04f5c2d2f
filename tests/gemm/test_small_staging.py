"""The kernel's copies into shared memory, replayed on the CPU from the planner's numbers."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from hpc_ops.gemm.routes.small.staging import Source, stagings


def _copied_chunks(staging, address, skipped, threads):
    """(place, source) for each chunk, as `Share::copies` and `Copies::start` find them."""
    first = address + skipped
    for index in range(staging.pass_chunks):
        run, chunk = divmod(index, staging.run_chunks[0])
        outer, inner = divmod(run, staging.inner_runs[0])
        place = first % 16 + outer * staging.outer_pitch + inner * staging.inner_pitch
        along = 16 * chunk - place % 16
        offset = outer * staging.outer_stride + inner * staging.inner_stride + along
        span = min(staging.extent - skipped, staging.span)
        reach = min(span - offset, (staging.outer_runs - outer) * staging.outer_stride)
        if along < staging.run_bytes:
            for step, ahead in enumerate(range(0, reach, staging.pass_stride)):
                yield place + along + step * staging.pass_pitch, first + offset + ahead


@st.composite
def _shares(draw):
    shape = draw(st.tuples(st.integers(1, 7), st.integers(1, 18), st.integers(1, 18)))
    itemsize = stride = draw(st.sampled_from([2, 4]))
    strides = [0, 0, 0]
    for dim in draw(st.permutations(range(3))):
        if shape[dim] > 1 and draw(st.integers(0, 7)):
            strides[dim] = stride + itemsize * draw(st.sampled_from([0, 0, 0, 1, 8, 100]))
            stride = strides[dim] * draw(st.sampled_from([shape[dim]] * 5 + [1]))
    address = 1024 + itemsize * draw(st.sampled_from([0, 0, 1, 3, 7]))
    matrices, rows = (draw(st.integers(1, size)) for size in shape[:2])
    share = (matrices, shape[1] if matrices > 1 else rows, shape[2])
    return Source(shape, tuple(strides), itemsize, address % 16 == 0), share, address


@settings(max_examples=100)
@given(_shares(), st.sampled_from([32, 96]))
def test_each_element_arrives_at_its_place_and_nothing_else_is_touched(drawn, threads):
    source, share, address = drawn
    for staging, size in stagings(source, share, threads, 0):
        last = [(source.shape[dim] - 1) // share[dim] for dim in (0, 1)]
        for group, part in {(0, 0), tuple(last)}:
            skipped = group * staging.group_stride + part * staging.part_stride
            copies = list(_copied_chunks(staging, address, skipped, threads))
            chunks = dict(copies)
            assert len(chunks) == len(copies)
            for place, chunk in copies:
                assert place % 16 == chunk % 16 == 0 and 0 <= place < size
                assert address - 16 < chunk < address + staging.extent
            corner = group * share[0], part * share[1], 0
            counts = (
                min(n, full - at) for n, full, at in zip(share, source.shape, corner, strict=True)
            )
            for index in itertools.product(*map(range, counts)):
                place = (address + skipped) % 16 + staging.pitches.at(*index)
                wanted = sum(
                    (at + i) * s for at, i, s in zip(corner, index, source.strides, strict=True)
                )
                assert chunks[place - place % 16] + place % 16 == address + wanted
