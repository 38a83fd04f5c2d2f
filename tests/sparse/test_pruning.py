from itertools import product

import pytest
import torch
from expecttest import assert_expected_inline

from hpc_ops import sparse

KINDS = [
    (torch.bfloat16, "2:4"),
    (torch.float16, "2:4"),
    (torch.float32, "2:4"),
    (torch.int8, "2:4"),
    (torch.float32, "1:2"),
    (torch.float16, "1:2"),
]


def message(function, *args, kind=RuntimeError, **kwargs):
    with pytest.raises(kind) as caught:
        function(*args, **kwargs)
    return str(caught.value)


def test_the_largest_are_kept_and_ties_go_to_the_first(device):
    nan = float("nan")
    weight = torch.tensor([[1, -5, 3, 2, 7, 7, 7, 7, 1, nan, 2, 3, 4, -6, 5]], device=device)
    expected = torch.tensor([[0, -5, 3, 0, 7, 7, 0, 0, 0, nan, 0, 3, 0, -6, 5]], device=device)
    torch.testing.assert_close(sparse.prune(weight), expected, rtol=0, atol=0, equal_nan=True)
    codes = torch.tensor([[127, 126, -128, 0]], dtype=torch.int8, device=device)
    assert sparse.prune(codes).tolist() == [[127, 0, -128, 0]]
    assert sparse.prune(weight[:, :6], "1:2").tolist() == [[0, -5, 3, 0, 7, 0]]


def test_tiles_keep_the_most_that_both_directions_allow(device):
    weight = torch.randint(-99, 99, (12, 20), device=device).float()
    pruned = sparse.prune(weight, method="tiles")
    assert sparse.is_pruned(pruned) and sparse.is_pruned(pruned.T)
    assert ((pruned == weight) | (pruned == 0)).all()
    rows = [row for row in product((0.0, 1.0), repeat=4) if sum(row) == 2]
    masks = torch.tensor(list(product(rows, repeat=4)), device=device)
    masks = masks[(masks.sum(1) == 2).all(-1)]
    best = torch.einsum("aibj,mij->abm", weight.abs().view(3, 4, 5, 4), masks).amax(-1)
    assert len(masks) == 90 and torch.equal(pruned.abs().view(3, 4, 5, 4).sum((1, 3)), best)


@pytest.mark.parametrize(("dtype", "pattern"), KINDS)
@pytest.mark.parametrize("shape", [(1, 1), (2, 70, 203), (128, 256), (0, 8), (5, 0)])
def test_every_device_gives_the_same_and_nothing_is_lost(dtype, pattern, shape, device):
    weight = torch.randint(-9, 10, shape).to(dtype)
    for method in ("rows", "tiles"):
        pruned = sparse.prune(weight.to(device), pattern, method=method)
        assert torch.equal(pruned.cpu(), sparse.prune(weight, pattern, method=method))
        packed, on_host = sparse.compress(pruned, pattern), sparse.compress(pruned.cpu(), pattern)
        assert (packed.shape, packed.dtype, packed.pattern) == (shape, dtype, pattern)
        assert torch.equal(packed.to_dense(), pruned)
        assert torch.equal(packed.values.cpu(), on_host.values)
        assert torch.equal(packed.metadata.cpu(), on_host.metadata)
    assert torch.equal(sparse.compress(pruned.mT, pattern).to_dense(), pruned.mT)


def test_the_layout_is_as_documented(device):
    weight = torch.zeros(130, 200, device=device)
    weight[107, 149], weight[107, 151] = 5, 6
    packed = sparse.compress(weight)
    assert packed.values.shape == (4, 3, 4, 64, 8) and packed.metadata.shape == (4, 3, 128)
    # Step 2, slab 1, row 43 of it, chunk 1, group 1 of that.
    assert packed.values[2, 1, 1, 43].tolist() == [0, 0, 5, 6, 0, 0, 0, 0]
    assert packed.metadata[2, 1, 43 // 16 * 32 + 43 % 8 * 4 + 1] == 0x44D44444


def test_compress_names_the_first_group_that_holds_too_much(device):
    weight = sparse.prune(torch.ones(2, 80, 150, device=device))
    weight[1, 70, 6] = weight[1, 79, 2] = 3
    assert not sparse.is_pruned(weight)
    assert_expected_inline(
        message(sparse.compress, weight, kind=ValueError),
        """hpc_ops.sparse.compress: expected `weight` to be 2:4 sparse, as sparse.prune leaves it, got [1.0, 1.0, 3.0, 0.0] at [1, 70, 4:8]""",
    )
    assert "[0, 0:2]" in message(sparse.compress, weight[0], "1:2", kind=ValueError)
    assert sparse.is_pruned(torch.tensor([[-0.0, -0.0, 1, 1]], device=device))
    assert not sparse.is_pruned(torch.tensor([[float("nan"), 0, 1, 1]], device=device))


def test_bad_arguments(device):
    weight = torch.ones(4, 4, device=device)
    messages = [
        message(sparse.prune, weight[0]),
        message(sparse.prune, weight.int()),
        message(sparse.prune, weight, "4:8", kind=ValueError),
        message(sparse.prune, weight, method="columns", kind=ValueError),
        message(sparse.compress, weight.char(), "1:2", kind=ValueError),
        message(sparse.compress, [[1.0]], kind=TypeError),
        message(sparse.compress(weight, prune=True).to, torch.int8),
    ]
    assert_expected_inline(
        "\n".join(messages),
        """\
hpc_ops.sparse.prune: expected `weight` to be a matrix or a batch, got shape [4]
hpc_ops.sparse.prune: expected `weight` to have dtype torch.bfloat16 or torch.float16 or torch.float32 or torch.int8, got torch.int32
hpc_ops.sparse.prune: expected `pattern` to be one of '2:4', '1:2', got '4:8'
hpc_ops.sparse.prune: expected `method` to be one of 'rows', 'tiles', got 'columns'
hpc_ops.sparse.compress: expected `pattern` to be one of '2:4', got '1:2'
hpc_ops.sparse.compress: expected `weight` to be a tensor, got list
hpc_ops.sparse.CompressedTensor.to: expected `dtype` to be of the same kind as torch.float32, since INT8 has a layout of its own, got torch.int8""",
    )


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements():
    row = torch.randint(-99, 99, (1, 2**15), dtype=torch.int8, device="cuda")
    packed = sparse.compress(row.expand(2**16 + 64, -1), prune=True)
    pruned = sparse.prune(row)
    assert torch.equal(packed.to_dense()[-1:], pruned)
    exact = (row.double() * pruned).sum().float()
    assert (sparse.linear(row, packed) == exact).all()
