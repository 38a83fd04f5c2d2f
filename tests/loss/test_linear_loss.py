import math
from functools import partial

import pytest
import torch
import torch._functorch.config
from expecttest import assert_expected_inline
from torch.utils.flop_counter import FlopCounterMode

import hpc_ops
from hpc_ops.gemm.execution import run_product
from hpc_ops.loss import strategies
from hpc_ops.loss.problem import Problem
from tests.contract import FLOATS, Case
from tests.contract.case import Make
from tests.contract.trial import Trial, noting
from tests.loss.cases import EVERY_OPTION, formula, head

loss_of = hpc_ops.linear_cross_entropy
GIB = 2**30


def trial_of(inputs, device, dtype):
    return Trial.of(Case("loss", inputs, loss_of, formula), device, dtype)


@pytest.fixture
def tiny_chunks(monkeypatch):
    monkeypatch.setattr(strategies, "_CHUNK_ROWS", 8)
    monkeypatch.setattr(strategies, "_LEAST_CHUNK_BYTES", 1)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_many_chunks_are_as_accurate_as_one(device, tiny_chunks, dtype, reduction):
    trial = trial_of(head((803,), 1099, 24, reduction=reduction, **EVERY_OPTION), device, dtype)
    trial.check()
    trial.check(partial(loss_of, algorithm="recomputed"))


@pytest.mark.parametrize("frozen", [(0,), (1,), (0, 1), (1, 3)])
@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_chunks_with_frozen_arguments(device, tiny_chunks, frozen, reduction):
    inputs = head((131,), 72, 16, bias=True, frozen=frozen, reduction=reduction)
    trial_of(inputs, device, torch.bfloat16).check()


@pytest.mark.parametrize("algorithm", ["early", "recomputed"])
def test_a_loss_scale_keeps_small_fp16_gradients(device, algorithm):
    tokens, classes = (4096, 32768) if device == "cuda" else (64, 512)
    x = torch.ones(tokens, 8, dtype=torch.float16, device=device)
    weight = x.new_zeros(classes, 8).requires_grad_()
    target = torch.zeros(tokens, dtype=torch.int64, device=device)
    with torch.autocast(device, torch.float16):
        loss = loss_of(x, weight, target, algorithm=algorithm)
    (loss * 65536).backward()
    assert (weight.grad[1:] == 65536 / classes).all()


def test_smoothing_leaves_out_ignored_tokens(device):
    x = torch.tensor([[0.0], [9.0]], device=device)
    weight = torch.tensor([[1.0], [0], [0], [0]], device=device)
    loss = loss_of(x, weight, torch.tensor([1, -100], device=device), label_smoothing=0.2)
    torch.testing.assert_close(loss.item(), math.log(4), rtol=2**-22, atol=0)


@pytest.mark.parametrize("algorithm", strategies.ALGORITHMS)
@pytest.mark.parametrize("tokens", [0, 6])
def test_no_counted_token_gives_nan_and_zero_gradients(device, algorithm, tokens):
    make = Make(device, torch.bfloat16)
    x, weight, target = make(tokens, 8), make(16, 8), torch.full((tokens,), -100, device=device)
    loss = loss_of(x, weight, target, algorithm=algorithm)
    loss.backward()
    assert loss.isnan() and not x.grad.any() and not weight.grad.any()


def test_a_bias_of_minus_infinity_masks_a_class(device):
    def inputs(make):
        call = head((9,), 1099, 8, bias=True)(make)
        bias = call.args[3].detach().index_fill(0, make.tensor([0, 1090], torch.int64), -math.inf)
        return call.replace({2: call.args[2].clamp(1, 1089), 3: bias.requires_grad_()})

    trial_of(inputs, device, torch.bfloat16).check()


def test_double_backward(device):
    def penalty(function):
        def of(x, weight, *rest, **options):
            loss = function(x, weight, *rest, **options)
            return torch.autograd.grad(loss, x, create_graph=True)[0] * 64

        return of

    case = Case("penalty", head((9,), 24, 8, **EVERY_OPTION), penalty(loss_of), penalty(formula))
    with hpc_ops.settings(strict=False):
        Trial.of(case, device, torch.bfloat16).check()


@pytest.mark.parametrize("with_grad", [False, True])
def test_an_exported_program_trains_at_any_size(device, tiny_chunks, with_grad):
    class Head(torch.nn.Module):
        def forward(self, *args):
            return loss_of(*args)

    trials = [trial_of(head((count,), 24, 8), device, torch.bfloat16) for count in (9, 70)]
    example = trials[0].call.args
    tokens = {0: torch.export.Dim("tokens")}
    with torch.set_grad_enabled(with_grad):
        program = torch.export.export(
            Head(), example, dynamic_shapes=((tokens, None, tokens, None),)
        )
    for trial in trials:
        trial.check(program.module())


@pytest.mark.slow
@torch._functorch.config.patch(donated_buffer=False)
def test_a_growing_batch_is_compiled_once_more_at_most(device, tiny_chunks):
    compiled = torch.compile(loss_of, fullgraph=True, backend="aot_eager")
    for tokens, stance in ((7, "default"), (9, "default"), (70, "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            trial_of(head((tokens,), 24, 8), device, torch.bfloat16).check(compiled, poison=False)


def test_flops_are_those_of_the_formula(device):
    call = head((9,), 24, 8, frozen=(1,))(Make(device, torch.bfloat16))
    counts = []
    for function in (loss_of, formula):
        with FlopCounterMode(display=False) as counter:
            function(*call.args).backward()
        counts.append(counter.get_total_flops())
    assert counts == [2 * 2 * 9 * 24 * 8] * 2


@pytest.mark.gpu
@pytest.mark.parametrize(("frozen", "products"), [((), 3), ((1,), 2), ((0,), 2), ((0, 1), 1)])
@pytest.mark.parametrize("algorithm", ["kept", "early"])
def test_a_frozen_factor_saves_its_product(device, frozen, products, algorithm):
    call = head((40,), 72, 16, frozen=frozen)(Make(device, torch.bfloat16))
    with hpc_ops.explain() as calls:
        loss = loss_of(*call.args, algorithm=algorithm)
        if loss.requires_grad:
            loss.backward()
    assert [plan.op for plan in calls].count("linear") == products


@pytest.mark.gpu
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_memory_does_not_grow_with_the_logits(device, reduction):
    tokens, classes = 65536, 8192
    call = head((tokens,), classes, 64, reduction=reduction)(Make(device, torch.bfloat16))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    loss_of(*call.args, **call.kwargs).sum().backward()
    assert torch.cuda.max_memory_allocated() - before < 2 * tokens * classes / 8


@pytest.mark.parametrize(
    ("tokens", "dtype", "reduction", "trains_weight", "expected"),
    [
        (8192, torch.bfloat16, "mean", True, "kept"),
        (8192, torch.float16, "mean", True, "early"),
        (8192, torch.bfloat16, "mean", False, "early"),
        (65536, torch.bfloat16, "mean", True, "early"),
        (65536, torch.bfloat16, "none", True, "recomputed"),
        (65536, torch.bfloat16, "none", False, "early"),
    ],
)
def test_the_strategy_at_a_large_vocabulary(tokens, dtype, reduction, trains_weight, expected):
    x, weight = (torch.empty(rows, 4096, dtype=dtype, device="meta") for rows in (tokens, 128256))
    problem = Problem(
        x, weight, None, None, -100, 0.0, None, reduction, (True, trains_weight, False)
    )
    assert strategies.choose(problem, None) == expected
    early_x_grad = x.nbytes * (expected == "early")
    assert strategies.plan(problem, expected).workspace_bytes - early_x_grad < 3 * GIB


def test_messages(device):
    make = Make(device, torch.bfloat16)
    x, weight, target = make(2, 3, 8), make(5, 8), make.integers(0, 5, 2, 3)
    calls = [
        partial(loss_of, x, weight, target.flatten()),
        partial(loss_of, x, weight, target.int()),
        partial(loss_of, x, weight.mT, target),
        partial(loss_of, x, weight[:0], target),
        partial(loss_of, x, weight.half(), target),
        partial(loss_of, x, weight, target, make(4)),
        partial(loss_of, x, weight, target, reduction="average"),
        partial(loss_of, x, weight, target, label_smoothing=1.5),
        partial(loss_of, x, weight, target, softcap=0.0),
        partial(loss_of, x, weight, target, reduction="none", algorithm="early"),
    ]
    lines = []
    for call in calls:
        with noting(call), pytest.raises((RuntimeError, ValueError)) as caught:
            call()
        lines.append(f"{caught.typename}: {caught.value}")
    assert_expected_inline(
        "\n".join(lines),
        """\
ValueError: hpc_ops.linear_cross_entropy: expected `target` to have shape [2, 3], a class for each row of `input`, got [6]
RuntimeError: hpc_ops.linear_cross_entropy: expected `target` to have dtype torch.int64 or torch.uint8, got torch.int32
RuntimeError: hpc_ops.linear_cross_entropy: expected `weight` to have shape [classes, 8], to suit `input`, got [8, 5]
RuntimeError: hpc_ops.linear_cross_entropy: expected `weight` to have from 1 to 2147483647 rows, got 0
RuntimeError: hpc_ops.linear_cross_entropy: expected `weight` to have dtype torch.bfloat16, got torch.float16
RuntimeError: hpc_ops.linear_cross_entropy: expected `bias` to have shape [5], got [4]
ValueError: hpc_ops.linear_cross_entropy: expected `reduction` to be one of 'none', 'sum', 'mean', got 'average'
RuntimeError: hpc_ops.linear_cross_entropy: expected `label_smoothing` to be from 0 to 1, got 1.5
ValueError: hpc_ops.linear_cross_entropy: expected `softcap` to be None, or from 1e-30 to 1e30, got 0.0
ValueError: hpc_ops.linear_cross_entropy: expected `algorithm` to be one that can run this call ('recomputed', 'kept', or a name from hpc_ops.candidates), got 'early'""",
    )


def test_schemas():
    ops = torch.ops.hpc_ops.linear_cross_entropy, torch.ops.hpc_ops.linear_cross_entropy_backward
    assert_expected_inline(
        "\n".join(str(op.default._schema) for op in ops),
        """\
hpc_ops::linear_cross_entropy(Tensor x, Tensor weight, Tensor? bias, Tensor target, SymInt ignore_index, float smoothing, float? softcap, str reduction, bool[] wanted, ScalarType dtype, str algorithm) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)
hpc_ops::linear_cross_entropy_backward(Tensor grad, Tensor divisor, Tensor logits_grad, Tensor x_grad, Tensor weight_grad, Tensor bias_grad, Tensor x, Tensor weight, Tensor? bias, Tensor target, SymInt ignore_index, float smoothing, float? softcap, str reduction, bool[] wanted) -> (Tensor?, Tensor?, Tensor?)""",
    )


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("shape", [(1099, 264, 72), (3, 40, 1024), (264, 8, 8), (24, 24, 24)])
def test_each_plan_of_a_product_can_add_to_its_own_output(device, dtype, shape):
    m, n, k = shape
    a, b = (torch.randint(4, (k, side), device=device).to(dtype) for side in (m, n))
    before = torch.randint(1, 9, (m, n), device=device).float()
    expected = before + (a.mT.double() @ b.double()).float()
    for plan in hpc_ops.candidates(hpc_ops.addmm, before, a.mT, b, torch.float32):
        out, plain = before.clone(), (1.0, 1.0, None, False, torch.float32)
        run_product((out, None), a.mT, b.mT, None, out, *plain, plan.name)
        assert torch.equal(out, expected), plan.name
