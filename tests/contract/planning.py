"""Cards to plan for without a GPU, and the check that a planner's plans fit each of them."""

from hpc_ops.runtime.cards import PORTABLE_SHARED_BYTES, Card

H100 = Card((9, 0), 132, 227 * 1024, (132, 66, 32, 16))
A100 = Card((8, 0), 108, 163 * 1024, (108,))
RTX_3090 = Card((8, 6), 82, PORTABLE_SHARED_BYTES, (82,))
B200 = Card((10, 0), 148, 227 * 1024, (148,))
RTX_5090 = Card((12, 0), 170, PORTABLE_SHARED_BYTES, (170,))
CARDS = (H100, H100.portable(), A100, RTX_3090, B200, RTX_5090)


def assert_plans_fit(planner, problems):
    """Each problem has plans on each card, told apart by name and within its shared memory.

    A problem is the tuple of arguments that `planner.propose` takes after the card.
    """
    problems = list(problems)
    assert problems
    for card in CARDS:
        for problem in problems:
            plans = list(planner.propose(card, *problem))
            names = [plan.name for plan in plans]
            where = f"for {problem} on {card}"
            assert plans, f"no plan {where}"
            assert len(set(names)) == len(names), f"plans share a name {where}"
            for plan in plans:
                assert plan.shared_bytes <= card.shared_bytes, f"{plan.name} does not fit {where}"
