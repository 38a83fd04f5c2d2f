"""Modules, messages, schemas and plans."""

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

import hpc_ops
from hpc_ops.probability import loss_ops, plans, softmax_ops
from hpc_ops.runtime.planner import Planner
from tests.contract.planning import CARDS, H100, assert_plans_fit

PROPOSERS = (
    plans.propose_softmax,
    plans.propose_loss,
    plans.propose_loss_backward,
)
PROBLEMS = [
    (outer, length, inner, itemsize, inputs)
    for outer in (1, 70000)
    for length in (1, 7, 64, 197, 1001, 50257, 1 << 20)
    for inner in (1, 3, 4096)
    for itemsize in (2, 4)
    for inputs in (1, 2)
]


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.nn.Softmax(1),
        lambda: torch.nn.LogSoftmax(-1),
        lambda: torch.nn.CrossEntropyLoss(torch.rand(9), ignore_index=2, label_smoothing=0.1),
        lambda: torch.nn.CrossEntropyLoss(reduction="none"),
    ],
)
def test_converted_module_runs_our_op(device, make):
    module = make().to(device)
    args = [torch.randn(4, 9, device=device)]
    if isinstance(module, torch.nn.CrossEntropyLoss):
        args.append(torch.arange(4, device=device))
    expected, keys = module(*args), module.state_dict().keys()
    hpc_ops.convert(module, verbose=False)
    assert type(module) is getattr(hpc_ops.nn, type(module).__name__)
    assert module.state_dict().keys() == keys
    torch.testing.assert_close(module(*args), expected)
    assert "torch.ops.hpc_ops" in torch.export.export(module, tuple(args)).graph_module.code


def test_messages_and_exception_types(device):
    x, target = torch.randn(4, 9, device=device), torch.arange(4, device=device)
    weight = x[0].abs()
    mistakes = [
        ("softmax", (x, 2), {}),
        ("log_softmax", (x, -3), {}),
        ("softmax", (x, 1.0), {}),
        ("cross_entropy", (x, [0, 1, 2, 3]), {}),
        ("cross_entropy", (x, target[:3]), {}),
        ("cross_entropy", (x, target[:, None]), {}),
        ("cross_entropy", (x.view(4, 3, 3), target.view(4, 1)), {}),
        ("cross_entropy", (x.view(4, 3, 3).mT, target.view(4, 1)), {}),
        ("cross_entropy", (x, target.int()), {}),
        ("cross_entropy", (x, target.float()), {}),
        ("cross_entropy", (x, x.long()), {}),
        ("cross_entropy", (x, x), {"ignore_index": 0}),
        ("cross_entropy", (x, target, weight[:8]), {}),
        ("cross_entropy", (x, target, weight.double()), {}),
        ("cross_entropy", (x, target, weight.clone().requires_grad_()), {}),
        ("cross_entropy", (x, target), {"reduction": "max"}),
        ("cross_entropy", (x, target), {"label_smoothing": 1.5}),
        ("cross_entropy", (x[0, 0], target[0]), {}),
    ]
    messages = []
    for name, args, kwargs in mistakes:
        with pytest.raises((RuntimeError, ValueError, IndexError, TypeError)) as stock:
            getattr(F, name)(*args, **kwargs)
        with pytest.raises(Exception, match="hpc_ops") as ours:
            getattr(hpc_ops, name)(*args, **kwargs)
        assert issubclass(stock.type, ours.type), f"{ours.value}: torch raises {stock.type}"
        messages.append(str(ours.value))
    assert_expected_inline(
        "\n".join(messages),
        """\
hpc_ops.softmax: expected `dim` to be from -2 to 1, got 2
hpc_ops.log_softmax: expected `dim` to be from -2 to 1, got -3
hpc_ops.softmax: expected `dim` to be an int, got float
hpc_ops.cross_entropy: expected `target` to be a tensor, got list
hpc_ops.cross_entropy: expected `target` to have shape [4] (classes) or [4, 9] (probabilities), got [3]
hpc_ops.cross_entropy: expected `target` to have shape [4] (classes) or [4, 9] (probabilities), got [4, 1]
hpc_ops.cross_entropy: expected `target` to have shape [4, 3] (classes) or [4, 3, 3] (probabilities), got [4, 1]
hpc_ops.cross_entropy: expected `target` to have shape [4, 3] (classes) or [4, 3, 3] (probabilities), got [4, 1]
hpc_ops.cross_entropy: expected `target` to have dtype torch.int64 or torch.uint8, got torch.int32
hpc_ops.cross_entropy: expected `target` to have dtype torch.int64 or torch.uint8, got torch.float32
hpc_ops.cross_entropy: expected `target` to have dtype torch.bfloat16 or torch.float16 or torch.float32, got torch.int64
hpc_ops.cross_entropy: expected `ignore_index` to be negative with probabilities, got 0
hpc_ops.cross_entropy: expected `weight` to have shape [9], got [8]
hpc_ops.cross_entropy: expected `weight` to have dtype torch.bfloat16 or torch.float16 or torch.float32, got torch.float64
hpc_ops.cross_entropy: expected `weight` to need no gradient with class targets, got requires_grad
hpc_ops.cross_entropy: expected `reduction` to be one of 'none', 'sum', 'mean', got 'max'
hpc_ops.cross_entropy: expected `label_smoothing` to be from 0 to 1, got 1.5
hpc_ops.cross_entropy: expected `input` to have classes in dimension 0, got []""",
    )


def test_schemas():
    ops = (
        softmax_ops.softmax,
        softmax_ops.log_softmax,
        softmax_ops.softmax_backward,
        loss_ops.cross_entropy,
        loss_ops.cross_entropy_backward,
    )
    assert_expected_inline(
        "\n".join(str(op.registered._schema) for op in ops),
        """\
hpc_ops::softmax(Tensor x, int dim, bool widen, str? algorithm) -> Tensor
hpc_ops::log_softmax(Tensor x, int dim, bool widen, str? algorithm) -> Tensor
hpc_ops::softmax_backward(Tensor grad, Tensor out, int dim, bool log, ScalarType dtype, str? algorithm) -> Tensor
hpc_ops::cross_entropy(Tensor x, Tensor target, Tensor? weight, int dim, SymInt ignore_index, float smoothing, str reduction, ScalarType dtype, str? algorithm) -> (Tensor, Tensor)
hpc_ops::cross_entropy_backward(Tensor grad, Tensor summaries, Tensor x, Tensor target, Tensor? weight, int dim, SymInt ignore_index, float smoothing, str reduction, str? algorithm) -> Tensor""",
    )


@pytest.mark.parametrize("propose", PROPOSERS)
def test_every_card_has_plans(propose):
    assert_plans_fit(Planner("probability", propose), PROBLEMS)


def test_column_parts_cover_the_column():
    for card in CARDS:
        for problem in PROBLEMS:
            for plan in plans.propose_softmax(card, *problem):
                if plan.algorithm == "columns":
                    tiling = plan.config.columns
                    assert 0 < tiling.length - (tiling.parts - 1) * tiling.span <= tiling.span
                    assert tiling.across * tiling.down <= 512


def test_default_plans():
    problems = [
        (100000, 10, 1),
        (100000, 197, 1),
        (524288, 128, 1),
        (16384, 4096, 1),
        (2048, 50257, 1),
        (1024, 131072, 1),
        (8, 131072, 1),
        (1, 1 << 20, 1),
        (16, 21, 262144),
        (1, 8192, 8192),
    ]
    lines = [
        f"{problem}: "
        + " ".join(propose(H100, *problem, 2, 1)[0].name for propose in PROPOSERS[:2])
        for problem in problems
    ]
    assert_expected_inline(
        "\n".join(lines),
        """\
(100000, 10, 1): staged:1x128/128 staged:1x128/128
(100000, 197, 1): staged:4x32/32 staged:4x32/32
(524288, 128, 1): on_chip:1x8x2/128 on_chip:1x4x4/128
(16384, 4096, 1): on_chip:1x128x4/128 on_chip:1x64x9/128
(2048, 50257, 1): on_chip:4x192x9/192 split:3x256x9/256
(1024, 131072, 1): on_chip:8x256x9/256 split:8x256x9/256
(8, 131072, 1): on_chip:8x512x4/512 split:16x256x4/256
(1, 1048576, 1): split:128x256x4/256 split:128x256x4/256
(16, 21, 262144): columns:1x1x128 columns:1x1x128
(1, 8192, 8192): columns:2x32x16 columns:2x32x16""",
    )
