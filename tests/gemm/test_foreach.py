"""What the contract's cases leave out of `foreach_mm`."""

import random
from collections import Counter

import pytest
import torch
from expecttest import assert_expected_inline
from torch.utils.flop_counter import FlopCounterMode

import hpc_ops
from hpc_ops.gemm.foreach.members import Kind
from hpc_ops.gemm.foreach.planning import planner
from tests.contract import FLOATS, Make
from tests.contract.memory import poisoned_allocations
from tests.contract.planning import H100, assert_plans_fit
from tests.gemm.cases_foreach import factors, stock_foreach_mm


@pytest.fixture
def make(device):
    return Make(device, torch.bfloat16)


def _whole_numbers(device, dtype, sizes):
    """Their products are exact in fp32, whatever the order of the sum."""

    def matrix(*shape):
        return torch.randint(-2, 3, shape, device=device).to(dtype)

    return factors(*sizes)(matrix).args


def _assert_exact(outputs, list_of_a, list_of_b):
    for out, a, b in zip(outputs, list_of_a, list_of_b, strict=True):
        assert torch.equal(out, (a.double() @ b.double()).to(a.dtype)), (a.shape, b.shape)


def test_schema():
    assert_expected_inline(
        str(torch.ops.hpc_ops.foreach_mm.default._schema),
        """hpc_ops::foreach_mm(Tensor[] list_of_a, Tensor[] list_of_b, str? algorithm) -> Tensor[]""",
    )


def test_mistakes_name_the_item(make):
    def complaint(*args, function=hpc_ops.foreach_mm):
        with pytest.raises((RuntimeError, TypeError)) as caught:
            function(*args)
        return f"{caught.typename}: {caught.value}"

    a, b = make(5, 16), make(16, 8)
    messages = [
        complaint([a, a], [b]),
        complaint([], [b]),
        complaint([a, a], [b, make(8, 16)]),
        complaint([a, make(2, 5, 16)], [b, b]),
        complaint([a, a.half()], [b, b.half()]),
        complaint([a], [b.float()]),
        complaint(a, [b]),
        complaint([a, a], [b, None]),
        complaint([a], [], None, function=torch.ops.hpc_ops.foreach_mm),
    ]
    assert_expected_inline(
        "\n".join(messages),
        """\
RuntimeError: hpc_ops.foreach_mm: expected `list_of_b` to hold 2 matrices, as `list_of_a` does, got 1
RuntimeError: hpc_ops.foreach_mm: expected `list_of_b` to hold 0 matrices, as `list_of_a` does, got 1
RuntimeError: hpc_ops.foreach_mm: expected `list_of_b[1]` to have 16 rows, since `list_of_a[1]` has shape [5, 16], got shape [8, 16]
RuntimeError: hpc_ops.foreach_mm: expected `list_of_a[1]` to be a matrix, got shape [2, 5, 16]
RuntimeError: hpc_ops.foreach_mm: expected `list_of_a[1]` to have dtype torch.bfloat16, got torch.float16
RuntimeError: hpc_ops.foreach_mm: expected `list_of_b[0]` to have dtype torch.bfloat16, got torch.float32
TypeError: hpc_ops.foreach_mm: expected `list_of_a` to be a list or a tuple, got Tensor
TypeError: hpc_ops.foreach_mm: expected `list_of_b[1]` to be a tensor, got NoneType
RuntimeError: hpc_ops.foreach_mm: expected `list_of_b` to hold a tensor, got an empty list""",
    )


def test_the_registered_op_refuses_another_device(make):
    with pytest.raises(RuntimeError, match="expected `list_of_b` to be on"):
        hpc_ops.gemm.foreach.products._run_dispatched(([make(2, 2)], [make(2, 2).to("meta")], None))


def test_empty_lists_and_tuples(make):
    assert hpc_ops.foreach_mm([], ()) == []
    (out,) = hpc_ops.foreach_mm(list_of_b=(make(3, 0),), list_of_a=(make(2, 3),))
    assert out.shape == (2, 0)


def test_only_what_is_needed_is_kept_and_computed(make):
    list_of_a = [make(4, 8), make(4, 8).detach(), make(6, 8)]
    list_of_b = [make(8, 2).detach(), make(8, 2).detach(), make(8, 2)]
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        outputs = hpc_ops.foreach_mm(list_of_a, list_of_b)
    assert [out.requires_grad for out in outputs] == [True, False, True]
    partners = list_of_b[0], list_of_b[2], list_of_a[2]
    assert [t.data_ptr() for t in kept] == [t.data_ptr() for t in partners]
    with FlopCounterMode(display=False) as counter:
        outputs[0].sum().backward()
    assert counter.get_total_flops() == 2 * 4 * 8 * 2
    assert list_of_a[2].grad is None and list_of_b[2].grad is None


def test_outputs_may_be_changed_in_place(make):
    a, b = make(4, 8), make(8, 2)
    first, second = hpc_ops.foreach_mm([a, a], [b, b])
    first.mul_(0)
    (ours,) = torch.autograd.grad((first + second).sum(), a)
    assert torch.equal(ours, torch.autograd.grad((a @ b).sum(), a)[0])


def test_double_backward(device):
    def second_gradients(function):
        torch.manual_seed(0)
        lists = _whole_numbers(device, torch.float32, [(3, 4, 5), (2, 1, 6)])
        leaves = [t.requires_grad_() for matrices in lists for t in matrices]
        loss = sum(out.square().sum() for out in function(*lists))
        first = torch.autograd.grad(loss, leaves, create_graph=True)
        return torch.autograd.grad(sum(gradient.sum() for gradient in first), leaves)

    pairs = zip(
        second_gradients(hpc_ops.foreach_mm), second_gradients(stock_foreach_mm), strict=True
    )
    assert all(torch.equal(*pair) for pair in pairs)


def test_transforms_and_other_dtypes_take_stock_torch(device):
    list_of_a, list_of_b = _whole_numbers(device, torch.float64, [(3, 4, 5), (2, 1, 6)])
    with hpc_ops.settings(strict=False):
        _assert_exact(hpc_ops.foreach_mm(list_of_a, list_of_b), list_of_a, list_of_b)
        a, b = list_of_a[0].float(), list_of_b[0].float()
        (tangent,) = torch.func.jvp(lambda x: hpc_ops.foreach_mm([x], [b]), (a,), (a,))[1]
    assert torch.equal(tangent, a @ b)


@pytest.mark.slow
def test_export(device):
    class Products(torch.nn.Module):
        def forward(self, list_of_a, list_of_b):
            return hpc_ops.foreach_mm(list_of_a, list_of_b)

    sizes = [(3, 4, 5), (8, 16, 24)]
    program = torch.export.export(Products(), _whole_numbers(device, torch.bfloat16, sizes))
    assert "hpc_ops.foreach_mm" in program.graph_module.code
    lists = _whole_numbers(device, torch.bfloat16, sizes)
    _assert_exact(program.module()(*lists), *lists)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("multiple", [1, 8])
def test_a_list_too_long_for_one_launch(device, dtype, multiple):
    draw = random.Random(multiple)
    sizes = [[draw.randrange(0, 150, multiple) for _ in range(3)] for _ in range(500)]
    lists = _whole_numbers(device, dtype, sizes)
    with poisoned_allocations():
        _assert_exact(hpc_ops.foreach_mm(*lists), *lists)


@pytest.mark.gpu
def test_every_plan_over_several_waves(device):
    sizes = [(1000, 1032, 200), (2048, 520, 64), (24, 4096, 520), (777, 333, 129), (8, 8, 30000)]
    lists = _whole_numbers(device, torch.bfloat16, sizes * 2)
    lists[1][::2] = [b.mT.contiguous().mT for b in lists[1][::2]]
    lists[0][::3] = [a.mT.contiguous().mT for a in lists[0][::3]]
    for plan in hpc_ops.candidates(hpc_ops.foreach_mm, *lists):
        with poisoned_allocations():
            _assert_exact(hpc_ops.foreach_mm(*lists, algorithm=plan.name), *lists)


@pytest.mark.gpu
def test_rows_more_than_2_to_the_31_elements_apart(device):
    (dense,), (b,) = _whole_numbers(device, torch.bfloat16, [(3, 8, 16)])
    a = dense.new_empty(2**31 + 16).as_strided((3, 16), (2**30, 1)).copy_(dense)
    for plan in hpc_ops.candidates(hpc_ops.foreach_mm, [a, a], [b, b]):
        _assert_exact(hpc_ops.foreach_mm([a, a], [b, b], algorithm=plan.name), [dense] * 2, [b, b])


def test_plans_fit_each_card():
    draw = random.Random(0)

    def census(aligned):
        kinds = (Kind(*(draw.randint(1, 40) for _ in range(3)), aligned) for _ in range(9))
        return tuple(sorted(Counter(kinds).items()))

    problems = [(dtype, False, census(dtype.itemsize == 2)) for dtype in FLOATS]
    assert_plans_fit(planner, [*problems, (torch.float32, True, census(False))])


def test_only_large_or_deep_products_leave_the_list():
    small, large, deep = Kind(2, 2, 2, True), Kind(128, 128, 128, True), Kind(1, 1, 4096, True)
    plan = planner.propose(H100, torch.bfloat16, False, ((deep, 1), (small, 30), (large, 2)))[0]
    assert {kind for kind, kernel in plan.config.kernels.items() if kernel} == {small}
