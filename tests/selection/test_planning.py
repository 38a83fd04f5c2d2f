"""What the kernels rely on in a plan, and which plans common sizes get."""

from expecttest import assert_expected_inline
from hypothesis import given, settings
from hypothesis import strategies as st

from hpc_ops.runtime.layout import ceil_div
from hpc_ops.selection.planning import MAX_K, MAX_WIDTH, planner
from tests.contract.planning import H100, assert_plans_fit


def up_to(limit):
    return st.integers(0, limit.bit_length()).flatmap(
        lambda bits: st.integers(1, min(2**bits, limit))
    )


@settings(max_examples=200)
@given(up_to(10**6), up_to(MAX_WIDTH), up_to(MAX_K), st.sampled_from((0, 7)), st.booleans())
def test_a_block_holds_every_step_of_its_descent(slices, width, k, lead, dense):
    k = min(k, width)
    problem = (slices, width, k, 2, width + lead, dense)
    assert_plans_fit(planner, [problem])
    for plan in planner.propose(H100, *problem):
        assert not plan.vendor
        if plan.config is None:
            continue
        (levels, log_fan_out, span, stride), threads, keys = plan.config
        sizes = [ceil_div(span, 1 << log_fan_out * level) for level in range(levels + 1)]
        assert sizes[-1] <= threads * keys
        assert threads <= 1024
        assert stride == sum(4 * ceil_div(size, 4) for size in sizes[1:])
        if levels:
            assert k << log_fan_out <= threads * keys
            assert ceil_div(width, 1 << log_fan_out * levels) >= k


def test_choices():
    def choice(slices, width, k):
        best, *_ = planner.propose(H100, slices, width, k, 4, width, True)
        return f"{slices}x{width} k{k}: {best.name}"

    sizes = [
        (1 << 20, 19, 2),
        (16384, 256, 8),
        (4096, 1024, 1024),
        (4096, 4096, 64),
        (64, 128256, 50),
        (1, 1 << 26, 100),
        (8, 4096, 1025),
        (1, 1 << 32, 1),
    ]
    assert_expected_inline(
        "\n".join(choice(*size) for size in sizes),
        """\
1048576x19 k2: thread
16384x256 k8: warp
4096x1024 k1024: radix:128x8
4096x4096 k64: tree:16^1,64x16
64x128256 k50: tree:64^1,416x8
1x67108864 k100: tree:128^2,800x16
8x4096 k1025: aten
1x4294967296 k1: aten""",
    )
