"""torch's sparse tensors, `prepare`, and indices that are wrong."""

import copy

import numpy as np
import pytest
import scipy.sparse
import torch
from expecttest import assert_expected_inline
from hypothesis import given
from hypothesis import strategies as st

import hpc_ops
from examples import graph_convolution
from hpc_ops import sparse
from hpc_ops.profiling.accuracy import assert_accurate
from hpc_ops.sparse.unstructured import sorted_tiles
from tests.contract import FLOATS, Make
from tests.contract.memory import poisoned_allocations
from tests.sparse.matrices import compressed, skewed_mask

pytestmark = pytest.mark.filterwarnings("ignore:Sparse (CSR tensor|invariant checks)")

LAYOUTS = torch.sparse_csr, torch.sparse_csc, torch.sparse_coo


def whole_numbers(make, *shape):
    """Their sums are exact in any order."""
    return make.integers(-3, 4, *shape, dtype=make.dtype).detach()


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_a_torch_tensor_gets_a_sparse_gradient(device, layout, index_dtype, dtype):
    make, mask = Make(device, dtype), skewed_mask(200, 150, device=device)
    full, x, upstream = make(200, 150).detach() * mask, make(150, 24), make(200, 24).detach()
    matrix = compressed(full, layout, index_dtype).requires_grad_()
    out = sparse.mm(matrix, x)
    matrix_grad, x_grad = torch.autograd.grad(out, (matrix, x), upstream)
    assert matrix_grad.layout == layout and matrix_grad._nnz() == matrix._nnz()

    def stock(a, x, upstream):
        return [a @ x, upstream @ x.T * (full != 0), a.T @ upstream]

    tensors = full, x.detach(), upstream
    exact = stock(*(tensor.double() for tensor in tensors))
    assert_accurate([out, matrix_grad.to_dense(), x_grad], stock(*tensors), exact)


@given(
    rows=st.integers(0, 700),
    columns=st.integers(0, 700),
    width=st.sampled_from([None, 0, 1, 2, 3, 8, 12, 40, 130]),
    density=st.sampled_from([0, 0.002, 0.05, 1]),
    layout=st.sampled_from(LAYOUTS),
    is_prepared=st.booleans(),
    deterministic=st.booleans(),
)
def test_any_shape(device, rows, columns, width, density, layout, is_prepared, deterministic):
    make = Make(device, torch.float32)
    full = whole_numbers(make, rows, columns) * skewed_mask(rows, columns, density, device)
    x = whole_numbers(make, columns, *[width] * (width is not None))
    matrix = full.to_sparse(layout=layout)
    matrix = sparse.prepare(matrix) if is_prepared else matrix
    torch.use_deterministic_algorithms(deterministic)
    try:
        with poisoned_allocations():
            out = sparse.mm(matrix, x)
    finally:
        torch.use_deterministic_algorithms(False)
    assert torch.equal(out.double(), full.double() @ x.double())


@pytest.mark.parametrize("entries", [0, 1000])
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_backward_densifies_nothing(device, layout, entries):
    side = 200_000
    places = torch.arange(entries, device=device) * torch.tensor([[199], [7]], device=device)
    values = torch.full((entries,), 2.0, device=device)
    matrix = torch.sparse_coo_tensor(places, values, (side, side), check_invariants=True)
    matrix = matrix.coalesce().to_sparse(layout=layout).requires_grad_()
    x = torch.ones(side, 4, device=device, requires_grad=True)
    matrix_grad, x_grad = torch.autograd.grad(sparse.mm(matrix, x).sum(), (matrix, x))
    assert matrix_grad.values().tolist() == [4] * entries and x_grad.sum() == 8 * entries


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_vector_by_sorted_tiles(device, dtype, monkeypatch):
    monkeypatch.setattr(sorted_tiles, "_LEAST_ENTRIES", 0)
    make, side, entries = Make(device, dtype), 50_000, 90_000
    rows = make.integers(0, 223, entries) * make.integers(0, 223, entries)
    places = torch.stack([rows, make.integers(0, side, entries)])
    values = whole_numbers(make, entries)
    coo = torch.sparse_coo_tensor(places, values, (side, side), check_invariants=True)
    matrix, x = sparse.prepare(coo), whole_numbers(make, side)
    assert matrix.pattern.sorted_columns is not None
    exact = torch.sparse.mm(coo.double(), x.double()[:, None])[:, 0]
    assert torch.equal(sparse.mm(matrix, x), exact.to(dtype))


def test_an_entry_that_is_not_stored_meets_no_nan(device):
    x = torch.tensor([1, torch.nan, 2], device=device)
    matrix = torch.tensor([[1.0, 0, 1], [0, 0, 0], [0, 1, 0]], device=device).to_sparse_csr()
    for operand in (matrix, sparse.prepare(matrix)):
        assert sparse.mm(operand, x).nan_to_num(-1).tolist() == [3, 0, -1]


def test_gradients_of_gradients(device):
    make = Make(device, torch.float32)
    matrix = sparse.prepare(skewed_mask(30, 20, 0.2, device).float().to_sparse())

    def second(product, values, x):
        first = torch.autograd.grad(
            product(values, x).square().sum(), (values, x), create_graph=True
        )
        return list(torch.autograd.grad(sum(g.square().sum() for g in first), (values, x)))

    def stock(values, x):
        return matrix.with_values(values).to_dense() @ x

    leaves = make(len(matrix.values)), make(20, 5)
    ours = second(lambda values, x: sparse.mm(matrix.with_values(values), x), *leaves)
    exact = second(stock, *(leaf.double() for leaf in leaves))
    assert_accurate(ours, second(stock, *leaves), exact)


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_a_prepared_matrix_converts_to_each_layout(device, layout):
    full = whole_numbers(Make(device, torch.float32), 40, 30) * skewed_mask(40, 30, 0.2, device)
    prepared = copy.deepcopy(sparse.prepare(full.to_sparse(layout=layout)))
    for matrix, expected in ((prepared, full), (prepared.t(), full.T)):
        assert matrix.shape == expected.shape and torch.equal(matrix.to_dense(), expected)
        for converted, kind in zip(
            (matrix.to_csr(), matrix.to_csc(), matrix.to_coo()), LAYOUTS, strict=True
        ):
            assert converted.layout == kind
            assert torch.equal(converted.values(), expected.to_sparse(layout=kind).values())
            assert torch.equal(converted.to_dense(), expected)


@pytest.mark.parametrize("form", ["csr", "csc", "coo", "lil", "dia", "bsr", "dok"])
def test_prepare_takes_scipy_matrices(device, form):
    full = np.array([[0, 2, 0, 1], [0, 0, 0, 0], [3, 0, 0, 4]], np.float64)
    for kind in (scipy.sparse.coo_array, scipy.sparse.coo_matrix):
        matrix = sparse.prepare(kind(full).asformat(form), device=device, dtype=torch.float32)
        assert sparse.mm(matrix, torch.eye(4, device=device)).tolist() == full.tolist()


def test_entries_at_one_place_are_summed(device):
    values = torch.tensor([1.0, 2, 4], device=device)
    places = torch.tensor([[1, 0, 1], [0, 1, 0]], device=device)
    coo = torch.sparse_coo_tensor(places, values, (2, 2), check_invariants=True)
    unsorted = scipy.sparse.csr_array(([2.0, 1, 4], [1, 0, 0], [0, 1, 3]), (2, 2), np.float32)
    for matrix in (coo, sparse.prepare(coo), sparse.prepare(unsorted, device=device)):
        assert sparse.mm(matrix, torch.eye(2, device=device)).tolist() == [[0, 2], [5, 0]]


def test_values_are_trained_in_place(device):
    source = torch.eye(3, device=device).to_sparse_csr()
    matrix = sparse.prepare(source)
    optimizer = torch.optim.SGD([matrix.values.requires_grad_()], lr=1)
    x = torch.tensor([1.0, 2, 3], device=device)
    sparse.mm(matrix, x).sum().backward()
    optimizer.step()
    assert sparse.mm(matrix.t(), x).tolist() == [0, -2, -6]
    assert source.values().tolist() == [1, 1, 1]


def test_export(device):
    class Product(torch.nn.Module):
        def forward(self, matrix, x):
            return sparse.mm(matrix.t(), x)

    full = torch.tensor([[0.0, 2, 0], [3, 0, 4]], device=device)
    inputs = sparse.prepare(full.to_sparse()), torch.eye(2, device=device)
    assert torch.equal(torch.export.export(Product(), inputs).module()(*inputs), full.T)


def test_other_calls_go_to_torch():
    full = torch.tensor([[0.0, 2], [3, 4]])
    matrix = full.to_sparse_csr()
    assert torch.equal(sparse.mm(matrix, full), full @ full)
    assert torch.equal(sparse.mm(matrix, full[0]), full @ full[0])
    assert torch.equal(sparse.mm(full.to_sparse(), full.to_sparse()).to_dense(), full @ full)
    assert torch.equal(sparse.mm(matrix, full, "amax"), torch.sparse.mm(matrix, full, "amax"))


def _csr(device, starts, columns):
    starts, columns = (torch.tensor(each, device=device) for each in (starts, columns))
    values = torch.ones(len(columns), device=device)
    return torch.sparse_csr_tensor(starts, columns, values, (2, 3), check_invariants=False)


def _message(function, *args):
    with pytest.raises((RuntimeError, TypeError)) as caught:
        function(*args)
    return str(caught.value)


def test_messages(device):
    x = torch.ones(3, device=device)
    good = _csr(device, [0, 1, 2], [0, 2])
    coo = torch.sparse_coo_tensor(
        [[1, 0], [0, 1]], [1.0, 1], (2, 3), device=device, check_invariants=False
    )
    messages = [
        _message(sparse.mm, _csr(device, [0, 1, 2], [0, 3]), x),
        _message(sparse.mm, _csr(device, [0, 1, 2], [-1, 0]).t(), x[:2]),
        _message(sparse.mm, coo._coalesced_(True), x),
        _message(sparse.prepare, _csr(device, [0, 3, 2], [0, 1])),
        _message(sparse.prepare, _csr(device, [0, 1, 1], [0, 1])),
        _message(sparse.prepare, _csr(device, [0, 2], [0, 1])),
        _message(sparse.prepare, x),
        _message(sparse.mm, good, x[:2]),
        _message(sparse.mm, good, x.half()),
        _message(sparse.prepare(good).with_values, x),
    ]
    assert_expected_inline(
        "\n".join(messages),
        """\
hpc_ops.sparse.mm: expected `mat1` to have column indices from 0 to 2, got 3 at position 1
hpc_ops.sparse.mm: expected `mat1` to have row indices from 0 to 2, got -1 at position 0
hpc_ops.sparse.mm: expected `mat1` to have sorted rows, since it is marked as coalesced, got 0 at position 1
hpc_ops.sparse.prepare: expected `matrix` to have row offsets that rise from 0 to 2, got 2 at position 2
hpc_ops.sparse.prepare: expected `matrix` to have row offsets that rise from 0 to 2, got 1 at position 2
hpc_ops.sparse.prepare: expected `matrix` to have 3 row offsets, got [2]
hpc_ops.sparse.prepare: expected `matrix` to be a 2-D CSR, CSC or COO tensor of scalars, or a SciPy sparse matrix, got a torch.strided tensor of shape [3]
hpc_ops.sparse.mm: expected `mat2` to be a vector or matrix of 3 rows, since `mat1` has shape [2, 3], got shape [2]
hpc_ops.sparse.mm: expected `mat2` to have dtype torch.float32, got torch.float16
hpc_ops.SparseMatrix.with_values: expected `values` to have shape [2], got [3]""",
    )


def test_indices_are_checked_again_after_a_change(device):
    matrix, x = _csr(device, [0, 1, 2], [0, 2]), torch.ones(3, device=device)
    sparse.mm(matrix, x)
    matrix.col_indices()[1] = 7
    assert "got 7 at position 1" in _message(sparse.mm, matrix, x)


@pytest.mark.gpu
@pytest.mark.parametrize("transposed", [False, True])
def test_unchecked_indices_stay_inside_the_tensors(device, transposed):
    make, side = Make(device, torch.float32), 3000
    wild = 2**40
    x, values = make(side, 8).detach(), make(5000).detach()
    for starts in (make.integers(-wild, wild, side + 1), make.integers(0, 5000, side + 1)):
        pattern = starts, make.integers(-wild, wild, 5000), *[None] * 7
        assert torch.ops.hpc_ops.sparse_sampled(x, x, *pattern).isnan().all()
        torch.ops.hpc_ops.sparse_mm(values, x, *pattern, side, transposed, None)
        torch.cuda.synchronize()


@pytest.mark.gpu
def test_a_torch_tensor_replays_in_a_graph(device):
    matrix, x = _csr(device, [0, 1, 2], [0, 2]), torch.ones(3, device=device)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = sparse.mm(matrix, x)
    matrix.col_indices()[1] = 1
    x[1] = 5
    graph.replay()
    assert out.tolist() == [1, 5]


@pytest.mark.gpu
def test_dense_rows_past_32_bit_offsets(device):
    far = torch.empty(2**31 + 8, device=device, dtype=torch.bfloat16).as_strided((3, 8), (2**30, 1))
    far.copy_(torch.arange(24).view(3, 8))
    out = sparse.mm(_csr(device, [0, 1, 2], [0, 2]).bfloat16(), far)
    assert torch.equal(out, far[::2])


@pytest.mark.gpu
@pytest.mark.parametrize(("strict", "algorithm"), [(False, "cusparse"), (True, "balanced")])
def test_a_large_unprepared_matrix_times_a_vector(device, strict, algorithm):
    matrix = torch.ones(2048, 2048, device=device).to_sparse_csr()
    with hpc_ops.settings(strict=strict), hpc_ops.explain() as calls:
        out = sparse.mm(matrix, torch.ones(2048, device=device))
    assert (out == 2048).all() and [call.algorithm for call in calls] == [algorithm]


def test_the_example_learns(device):
    assert graph_convolution.train(device, nodes=1600, steps=25) > 0.8
