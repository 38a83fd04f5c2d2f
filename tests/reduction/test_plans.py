from itertools import product

from expecttest import assert_expected_inline

from hpc_ops.reduction.norm_plans import propose_backward, propose_forward
from hpc_ops.runtime.layout import PACK_BYTES
from hpc_ops.runtime.planner import Planner
from tests.contract.planning import CARDS, H100, assert_plans_fit

WIDTHS = (1, 7, 65, 255, 768, 4097, 16384, 50257, 262144, 2500003)
SHAPES = list(product((1, 333, 70001), WIDTHS, (2, 4)))
FORWARD = [(*shape, *rest) for shape in SHAPES for rest in ((1, False), (2, True))]
BACKWARD = [(*shape, operands, 2) for shape in SHAPES for operands in (2, 3)]


def test_plans_fit_every_card():
    assert_plans_fit(Planner("forward", propose_forward), FORWARD)
    assert_plans_fit(Planner("backward", propose_backward), BACKWARD)


def test_plans_cover_every_element():
    problems = [*product([propose_forward], FORWARD), *product([propose_backward], BACKWARD)]
    for card, (propose, problem) in product(CARDS[:2], problems):
        rows, width, itemsize = problem[:3]
        for plan in propose(card, *problem):
            sweep, tiling = plan.config, plan.config.tiling
            stride = sweep.teams * tiling.block_rows
            assert sweep.steps * stride >= rows
            assert sweep.steps == 1 or stride * width * itemsize % PACK_BYTES == 0
            assert (tiling.parts - 1) * tiling.span < width <= tiling.parts * tiling.span
            if tiling.packs:
                lead = max(row * width * itemsize % PACK_BYTES for row in range(8))
                room = tiling.threads * tiling.packs * PACK_BYTES
                assert lead + min(tiling.span, width) * itemsize <= room


def test_chosen_plans():
    shapes = [
        (8, 16384),
        (40, 48),
        (64, 4096),
        (524288, 128),
        (500000, 65),
        (16384, 4096),
        (4096, 16384),
        (1024, 50257),
        (1024, 65536),
        (4, 1 << 22),
    ]
    lines = [
        f"{rows}x{width}: {propose_forward(H100, rows, width, 2, 1, False)[0].name} "
        f"{propose_backward(H100, rows, width, 2, 2, 2)[0].name}"
        for rows, width in shapes
    ]
    assert_expected_inline(
        "\n".join(lines),
        """\
8x16384: on_chip:8x128x2/128 on_chip:8x128x2/128,8t2s
40x48: on_chip:1x4x2/128 on_chip:1x4x2/128,2t2s
64x4096: on_chip:1x256x2/256 on_chip:1x256x2/256,64t2s
524288x128: on_chip:1x4x4/128 on_chip:1x8x2/256,264t2s
500000x65: on_chip:1x1x0/128 on_chip:1x8x2/512,132t2s
16384x4096: on_chip:1x128x4/128 on_chip:1x256x2/512,132t2s
4096x16384: on_chip:1x256x8/256 on_chip:1x512x4/512,132t2s
1024x50257: on_chip:4x256x7/256,64t1s on_chip:4x416x4/416,32t2s
1024x65536: on_chip:4x256x8/256 on_chip:4x512x4/512,32t2s
4x4194304: split:256x256x8/256 split:512x512x2/512,1t2s""",
    )
