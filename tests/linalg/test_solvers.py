import itertools
from functools import partial

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import hpc_ops
from hpc_ops import linalg
from hpc_ops.linalg.planning import Problem, Task, planner
from tests.contract.planning import assert_plans_fit
from tests.linalg.matrices import DTYPES, assert_as_small, conditioned, lu_residual, residual

FLAGS = (False, True)
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
every_team = pytest.mark.parametrize("n", [3, 4, 7, 16, 27, 50, 96])


def sizes(device):
    return (1, 2, 3, 4, 5, 8, 12, 16, 17, 32, 33, 64, 75, 104, 128) if device == "cuda" else (3, 9)


def layouts(tensor):
    """Row-major, column-major, and with an odd leading dimension and address."""
    yield tensor.contiguous()
    yield tensor.mT.contiguous().mT
    yield torch.nn.functional.pad(tensor, (1, 2), value=torch.nan)[..., 1:-2]


@pytest.fixture
def anywhere(device):
    """The largest matrices of 8-byte elements go to torch on cards with little shared memory."""
    roomy = device == "cuda" and torch.cuda.get_device_capability() == (9, 0)
    with hpc_ops.settings(strict=roomy):
        yield device


@every_dtype
@pytest.mark.parametrize("condition", [10, 1e6])
def test_cholesky_residuals(anywhere, dtype, condition):
    for n, upper in itertools.product(sizes(anywhere), FLAGS):
        A = conditioned(9, n, condition, dtype, anywhere, definite=True)
        B = torch.randn(9, n, 5, dtype=dtype, device=anywhere)
        stock = torch.linalg.cholesky(A, upper=upper)
        stock_X = torch.cholesky_solve(B, stock, upper)
        for given, factor in zip(layouts(A), layouts(stock), strict=True):
            ours = linalg.cholesky(given, upper=upper)
            assert torch.equal(ours, ours.triu() if upper else ours.tril())
            lower = (L.mH if upper else L for L in (ours, stock))
            assert_as_small(*(residual(L, L.mH, A) for L in lower), dtype)
            X = linalg.cholesky_solve(B, factor, upper)
            assert_as_small(residual(A, X, B), residual(A, stock_X, B), dtype)


@every_dtype
@pytest.mark.parametrize("condition", [10, 1e6])
def test_lu_and_solve_residuals(anywhere, dtype, condition):
    for n in sizes(anywhere):
        A = conditioned(9, n, condition, dtype, anywhere)
        B = torch.randn(9, n, n + 3, dtype=dtype, device=anywhere)
        stock = torch.linalg.lu_factor(A)
        stock_residual = residual(A, torch.linalg.solve(A, B), B)
        for matrix, sides in zip(layouts(A), layouts(B), strict=True):
            assert_as_small(
                lu_residual(A, *linalg.lu_factor(matrix)), lu_residual(A, *stock), dtype
            )
            assert_as_small(residual(A, linalg.solve(matrix, sides), B), stock_residual, dtype)
        for left, adjoint in itertools.product(FLAGS, FLAGS):
            sides, M = B if left else B.mT, A.mH if adjoint else A
            both = (
                module.lu_solve(*stock, sides, left=left, adjoint=adjoint)
                for module in (linalg, torch.linalg)
            )
            residuals = (residual(*((M, X) if left else (X, M)), sides) for X in both)
            assert_as_small(*residuals, dtype)


@every_dtype
def test_triangular_residuals_and_the_unused_triangle(anywhere, dtype):
    for n in sizes(anywhere):
        LU = torch.linalg.lu_factor(conditioned(9, n, 1e6, dtype, anywhere)).LU
        ones = torch.ones(n, n, dtype=torch.bool, device=anywhere)
        for upper, left, unit in itertools.product(FLAGS, FLAGS, FLAGS):
            A = LU.tril(-1) + ones.triu().tril() if unit else LU.triu().mT
            A, used = (A.mT, ones.triu(int(unit))) if upper else (A, ones.tril(-int(unit)))
            B = torch.randn(9, *((n, 8) if left else (37, n)), dtype=dtype, device=anywhere)
            options = {"upper": upper, "left": left, "unitriangular": unit}
            stock = torch.linalg.solve_triangular(A, B, **options)
            for given in layouts(A.where(used, torch.nan)):
                both = linalg.solve_triangular(given, B, **options), stock
                assert_as_small(*(residual(*((A, X) if left else (X, A)), B) for X in both), dtype)


@every_dtype
def test_pivots_are_lapacks(anywhere, dtype):
    for shape in [
        (4, 4),
        (3, 2),
        (1, 9),
        (9, 1),
        (16, 16),
        (30, 21),
        (21, 70),
        (100, 40),
        (64, 64),
    ]:
        A = torch.randn(5, *shape, dtype=dtype)
        A[0, :, 0] = 1  # A tie goes to the first row.
        ours, stock = linalg.lu_factor(A.to(anywhere)), torch.linalg.lu_factor(A)
        assert torch.equal(ours.pivots.cpu(), stock.pivots)
        assert_as_small(lu_residual(A.to(anywhere), *ours), lu_residual(A, *stock), dtype)


@pytest.mark.gpu
@every_dtype
@every_team
def test_lu_without_pivoting(device, dtype, n):
    A = conditioned(9, n, 100, dtype, device, definite=True)
    ours, stock = (module.lu_factor(A, pivot=False) for module in (linalg, torch.linalg))
    assert ours.pivots.tolist() == [list(range(1, n + 1))] * 9
    assert_as_small(lu_residual(A, *ours), lu_residual(A, *stock), dtype)


@pytest.mark.gpu
@every_dtype
@every_team
def test_cholesky_reports_each_failure_and_spoils_no_other(device, dtype, n):
    eye = torch.eye(n, dtype=dtype, device=device)
    last = eye.clone()
    last[-1, -1] = 0
    A = torch.stack([eye, torch.ones_like(eye), eye * torch.nan, -eye, last, 4 * eye])
    L, info = linalg.cholesky_ex(A)
    assert info.tolist() == [0, 2, 1, 1, n, 0]
    assert torch.equal(L[0], eye) and torch.equal(L[-1], 2 * eye)


@pytest.mark.gpu
@every_team
def test_cholesky_ignores_the_unused_triangle(device, n):
    A = conditioned(5, n, 10, torch.float32, device, definite=True)
    above = torch.full_like(A, torch.nan).triu(1)
    L = linalg.cholesky(A)
    assert torch.equal(linalg.cholesky(A + above), L)
    assert torch.equal(linalg.cholesky((A + above).mT, upper=True), L.mT)
    assert torch.equal(linalg.cholesky_solve(A, L + above), linalg.cholesky_solve(A, L))
    assert torch.equal(linalg.cholesky_solve(A, (L + above).mT, True), linalg.cholesky_solve(A, L))


@pytest.mark.gpu
@every_dtype
@every_team
def test_lu_reports_each_singular_matrix_and_spoils_no_other(device, dtype, n):
    A, B = (torch.randn(6, n, k, dtype=dtype, device=device) for k in (n, 2))
    clean = linalg.solve(A, B)
    # As in torch, equal rows cancel exactly only in small matrices.
    A[1, :, 1], A[2, -1], A[3], A[4] = 0, A[2, 0] * (n <= 32), 0, torch.nan
    X, info = linalg.solve_ex(A, B)
    LU, pivots, lu_info = linalg.lu_factor_ex(A)
    assert info.tolist() == lu_info.tolist() == [0, 2, n, 1, 0, 0]
    assert torch.equal(X[::5], clean[::5]) and LU[:4].isfinite().all()
    assert pivots.min() >= 1 and pivots.max() <= n


@pytest.mark.gpu
@every_team
def test_a_pivot_outside_the_matrix_gives_nan(device, n):
    A = torch.randn(4, n, n, device=device)
    LU, pivots = linalg.lu_factor(A)
    pivots[1:, -1] = torch.tensor([0, n + 1, -(2**31)])
    X = linalg.lu_solve(LU, pivots, A)
    assert X[0].isfinite().all() and X[1:].isnan().all()


@pytest.mark.gpu
@pytest.mark.parametrize("n", [2, 6])
def test_long_batches_and_distant_rows(device, n):
    A = torch.randn(65537, n, n, device=device)
    assert torch.equal(linalg.lu_factor_ex(A).LU[-1], linalg.lu_factor_ex(A[-1]).LU)
    # Past 2^31 elements there would be 8 GB, so this is past 2^31 bytes.
    far = torch.empty(2**29 + 64, device=device).as_strided((2, n, n), (2**29, n, 1)).copy_(A[:2])
    assert torch.equal(linalg.solve_ex(far, far.mT)[0], linalg.solve_ex(A[:2], A[:2].mT)[0])


@pytest.mark.parametrize(
    "call",
    [
        lambda module, A: module.cholesky(A),
        lambda module, A: module.cholesky(A[1]),
        lambda module, A: module.cholesky_ex(A, check_errors=True),
        lambda module, A: module.lu_factor(A),
        lambda module, A: module.lu_factor_ex(A, check_errors=True),
        lambda module, A: module.solve(A, A),
        lambda module, A: module.solve_ex(A, A, check_errors=True),
        lambda module, A: module.cholesky(A[:, :1]),
        lambda module, A: module.solve(A, A.double()),
        lambda module, A: module.solve_triangular(A, A[:, :1], upper=True),
        lambda module, A: module.lu_solve(A, A[:, 0].long(), A),
    ],
)
def test_errors_are_torchs(device, call):
    A = torch.stack([torch.eye(2), torch.ones(2, 2)]).to(device)
    with pytest.raises(RuntimeError) as stock:
        call(torch.linalg, A)
    with hpc_ops.settings(strict=False), pytest.raises(stock.type) as ours:
        call(linalg, A)
    assert str(ours.value) == str(stock.value)


def test_ops_check_their_operands(device):
    A = torch.eye(3, device=device)
    with pytest.raises(RuntimeError, match=r"solve: expected `B` to have shape \[3, 3\], got \[2"):
        torch.ops.hpc_ops.solve(A, A[:2], None)
    with pytest.raises(RuntimeError, match="cholesky: expected `A` to hold square matrices"):
        torch.ops.hpc_ops.cholesky(A[:2], False, None)


def test_larger_matrices_go_to_torch(device):
    with hpc_ops.settings(strict=False):
        assert hpc_ops.plan(linalg.cholesky, torch.eye(129, device=device)).algorithm == "reference"


def test_second_derivatives(device):
    A = conditioned(2, 3, 3, torch.float64, device, definite=True).requires_grad_()
    B = torch.randn(2, 3, 2, dtype=A.dtype, device=device, requires_grad=True)
    for function in (
        linalg.solve,
        partial(linalg.solve_triangular, upper=True),
        lambda A, B: linalg.cholesky_solve(B, linalg.cholesky(A + A.mT)),
        lambda A, B: linalg.lu_solve(*linalg.lu_factor(A), B),
    ):
        assert torch.autograd.gradgradcheck(function, (A, B), fast_mode=True)


def test_flops(device):
    A = torch.eye(6, device=device).expand(5, 6, 6)
    with FlopCounterMode(display=False) as counter:
        linalg.solve_ex(A, A[..., :2])
    assert counter.get_total_flops() == 5 * (2 * 6**3 // 3 + 2 * 6 * 6 * 2)


def test_plans_fit():
    problems = itertools.product((0, 1), (1, 5000), (1, 4, 5, 32, 33, 104, 128), (0, 1, 50, 1000))
    assert_plans_fit(
        planner,
        (
            (Problem(scalar, Task.SOLVE if sides else Task.LU, batch, n, n, sides),)
            for scalar, batch, n, sides in problems
        ),
    )


@pytest.mark.gpu
@pytest.mark.parametrize("n", [3, 20])
@pytest.mark.parametrize("scale", [2.0**-130, 2.0**126])
def test_extreme_scales(device, n, scale):
    eye = torch.eye(n, device=device)
    assert torch.equal(linalg.cholesky(eye * scale), eye * scale**0.5)
    for A in (eye * scale, (eye * scale).to(torch.complex64)):
        assert torch.equal(linalg.solve(A, A).real, eye)


@pytest.mark.gpu
@every_dtype
@pytest.mark.parametrize("n", [4, 45, 104])
def test_every_plan_agrees_with_torch_on_conjugate_slices(device, dtype, n):
    noise = torch.randn(3, n + 2, n + 5, dtype=dtype, device=device)
    A = (noise / (4 * n) + torch.eye(n + 2, n + 5, device=device))[:, :n, :n].mH
    B, pivots = noise[:, :n, :2].conj(), torch.randint(1, n + 1, (3, n), device=device).int()
    for name, args, options in (
        ("cholesky", (A @ A.mH,), {"upper": True}),
        ("lu_factor", (A,), {}),
        ("solve", (A.flip(1), B), {}),
        ("solve_triangular", (A, B), {"upper": True}),
        ("solve_triangular", (A, B.mT), {"upper": True, "left": False}),
        ("cholesky_solve", (B, A.tril()), {}),
        ("lu_solve", (A, pivots, B), {"adjoint": True}),
    ):
        ours, stock = getattr(linalg, name), getattr(torch.linalg, name, torch.cholesky_solve)
        with hpc_ops.settings(strict=False):
            for plan in hpc_ops.candidates(ours, *args, **options):
                actual = ours(*args, **options, algorithm=plan.name)
                torch.testing.assert_close(actual, stock(*args, **options), msg=f"{name} {plan}")
