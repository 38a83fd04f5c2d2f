"""Small whole numbers make every sum exact, so results must match to the bit."""

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from torch.utils.flop_counter import FlopCounterMode

import hpc_ops
from hpc_ops import sparse
from hpc_ops.runtime.cards import Card
from hpc_ops.sparse.structured.planning import propose
from tests.sparse.test_pruning import message

H100 = Card((9, 0), 132, 227 * 1024, (132, 66, 32, 16))
BF16 = torch.bfloat16
DTYPES = [BF16, torch.float16, torch.int8, torch.float32]


@pytest.fixture
def tf32():
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    yield
    matmul.fp32_precision = before


def whole(device, dtype, *shape):
    return torch.randint(-4, 5, shape, device=device).to(dtype)


def factors(device, dtype, x_shape, weight_shape):
    pattern = "1:2" if dtype == torch.float32 else "2:4"
    x, dense = whole(device, dtype, *x_shape), whole(device, dtype, *weight_shape)
    dense = sparse.prune(dense, pattern)
    return x, sparse.compress(dense, pattern), x.double() @ dense.double().mT


def assert_every_plan_gives(exact, *args, tolerance=0.0, **options):
    plans = hpc_ops.candidates(sparse.linear, *args, **options) if exact.is_cuda else []
    for name in [None, *(plan.name for plan in plans)]:
        out = sparse.linear(*args, **options, algorithm=name)
        assert out.is_contiguous() and out.shape == exact.shape
        assert torch.allclose(out, exact.to(out.dtype), tolerance, tolerance), name


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 1), (13, 300, 1003), (600, 1096, 528)])
def test_products(dtype, m, n, k, device, tf32):
    x, weight, exact = factors(device, dtype, (m, k), (n, k))
    assert_every_plan_gives(exact, x, weight)


@pytest.mark.gpu
@pytest.mark.parametrize("k", [64, 1100, 2304])
def test_blocks_that_take_several_tiles(k):
    x, weight, exact = factors("cuda", BF16, (3000, k), (4104, k))
    assert_every_plan_gives(exact, x, weight)
    assert_every_plan_gives(exact, x, weight, out_dtype=torch.float32)
    residual = whole("cuda", BF16, *exact.shape)
    assert_every_plan_gives(exact + residual, x, weight, residual=residual)
    gelu = F.gelu(exact.to(BF16).float())
    assert_every_plan_gives(gelu, x, weight, activation="gelu", tolerance=2**-7)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("n", "matrices"), [(264, ()), (261, (2,))])
def test_terms_for_each_channel_and_matrix(dtype, n, matrices, device, tf32):
    x, weight, sums = factors(device, dtype, (2, 270, 128), (*matrices, n, 128))
    out_dtype = BF16 if dtype == torch.int8 else dtype
    alpha, bias = whole(device, torch.float32, n) / 2, whole(device, BF16, 2, 2 * n)[:, ::2]
    beta, residual = whole(device, torch.float16, 2, n), whole(device, out_dtype, 2, 270, n)
    options = {"alpha": alpha, "out_dtype": out_dtype}
    total = sums * alpha + bias[:, None]
    bounds = {"activation": "relu", "threshold": 3.0, "upper_bound": 40.0}
    bounded = torch.where(total > 3, total.clamp_max(40), 0)
    assert_every_plan_gives(bounded, x, weight, bias, **options, **bounds)
    total = total + beta[:, None] * residual
    assert_every_plan_gives(total, x, weight, bias, **options, beta=beta, residual=residual)


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_gelu_with_a_scale(approximate, device):
    x, weight, sums = factors(device, BF16, (200, 64), (256, 64))
    activation = {"none": "gelu", "tanh": "gelu_tanh"}[approximate]
    options = {"activation": activation, "gelu_scale": 3.0, "out_dtype": torch.float32}
    exact = 3 * F.gelu(sums / 16, approximate=approximate)
    assert_every_plan_gives(exact, x, weight, alpha=1 / 16, tolerance=1e-5, **options)
    options["out_dtype"] = BF16
    assert_every_plan_gives(exact, x, weight, alpha=1 / 16, tolerance=2**-7, **options)


def test_int8_output_rounds_to_even_and_saturates(device):
    x, weight, sums = factors(device, torch.int8, (200, 512), (264, 512))
    residual = whole(device, torch.int8, 200, 264)
    exact = (sums / 2 + residual).round().clamp(-128, 127)
    assert exact.min() == -128 and exact.max() == 127
    assert_every_plan_gives(exact, x, weight, alpha=0.5, residual=residual, out_dtype=torch.int8)


def test_int8_sums_are_whole_numbers(device):
    """In fp32, the ones between the large halves would be lost."""
    row = torch.tensor([127] * 8192 + [1] * 256 + [-127] * 8192, dtype=torch.int8, device=device)
    weight = sparse.compress(row.abs().expand(256, -1), prune=True)
    assert_every_plan_gives(torch.full((3, 256), 128, device=device), row.expand(3, -1), weight)


def test_one_input_under_many_weights(device):
    x, weight, exact = factors(device, BF16, (140, 64), (3, 256, 64))
    assert_every_plan_gives(exact, x, weight)


def test_bounds_stop_the_gradient(device):
    x = torch.tensor([[-1.0], [1], [2], [4], [7]], device=device, dtype=BF16, requires_grad=True)
    weight = sparse.compress(torch.ones(1, 1, device=device, dtype=BF16))
    out = sparse.linear(x, weight, activation="relu", threshold=1.0, upper_bound=6.0)
    out.sum().backward()
    assert out.flatten().tolist() == [0, 0, 2, 4, 6]
    assert x.grad.flatten().tolist() == [0, 0, 1, 1, 0]


def test_a_beta_of_zero_leaves_the_residual_unread(device):
    x, weight, exact = factors(device, BF16, (5, 64), (8, 64))
    residual = torch.full((5, 8), float("nan"), dtype=BF16, device=device)
    assert_every_plan_gives(exact, x, weight, beta=0.0, residual=residual)


@pytest.mark.parametrize(("m", "n", "k"), [(0, 8, 8), (3, 0, 8), (3, 8, 0)])
def test_empty_sides(m, n, k, device):
    x, weight, exact = factors(device, BF16, (m, k), (n, k))
    bias = whole(device, BF16, n)
    assert torch.equal(sparse.linear(x, weight, bias), (exact + bias).to(BF16))


def test_two_layers_and_a_view(device):
    x, first, hidden = factors(device, BF16, (2, 3, 8), (16, 8))
    second = sparse.compress(whole(device, BF16, 24, 16), prune=True)
    out = sparse.linear(sparse.linear(x, first), second).view(6, 2, 12)
    assert torch.equal(out, (hidden @ second.to_dense().double().T).to(BF16).view(6, 2, 12))


def test_65537_matrices(device):
    x, weight, sums = factors(device, BF16, (65537, 1, 8), (8, 8))
    bias = whole(device, BF16, 65537, 8)
    assert_every_plan_gives(sums + bias[:, None], x, weight, bias)


@pytest.mark.gpu
def test_rows_that_are_2_to_the_30_apart():
    x, weight, exact = factors("cuda", torch.int8, (3, 64), (256, 64))
    spread = x.new_empty(2**31 + 64).as_strided((3, 64), (2**30, 1)).copy_(x)
    assert_every_plan_gives(exact, spread, weight)


@pytest.mark.parametrize("pattern", ["2:4", "1:2"])
def test_fp32_keeps_its_precision_by_default(pattern, device):
    x = torch.full((4, 8), 1 + 2**-20, device=device)
    weight = sparse.compress(torch.eye(8, device=device), pattern)
    assert torch.equal(sparse.linear(x, weight), x)


def test_tf32_needs_both_the_pattern_and_the_switch():
    def best(pattern, tf32):
        return propose(H100, (1, 4096, 4096, 4096), torch.float32, pattern, False, tf32, 128)[
            0
        ].algorithm

    assert [best("1:2", True), best("1:2", False), best("2:4", True)] == ["wgmma", "dense", "dense"]


@pytest.mark.parametrize("dtype", [BF16, torch.int8])
@pytest.mark.parametrize("size", [(1, 1, 1, 1), (1, 16, 14336, 4096), (3, 5000, 700, 90)])
def test_plans_fit_the_card_and_differ_in_name(size, dtype):
    plans = propose(H100, size, dtype, "2:4", False, False, 16)
    assert len({plan.name for plan in plans}) == len(plans)
    assert max(plan.shared_bytes for plan in plans) <= H100.shared_bytes
    assert {
        p.algorithm for p in propose(H100.portable(), size, dtype, "2:4", False, False, 16)
    } == {"mma"}


@pytest.mark.gpu
def test_the_autotuner_chooses_among_the_plans(tmp_path):
    x, weight, exact = factors("cuda", BF16, (40, 512), (256, 512))
    with hpc_ops.settings(tuning_dir=tmp_path):
        (result,) = hpc_ops.autotune(sparse.linear, x, weight)
        plan = hpc_ops.plan(sparse.linear, x, weight)
        assert plan.tuned and plan.name == result.winner.plan
        assert torch.equal(sparse.linear(x, weight), exact.to(BF16))


def test_flops_count_the_kept_half(device):
    x, weight, _ = factors(device, BF16, (5, 64), (8, 64))
    with FlopCounterMode(display=False) as counter:
        sparse.linear(x, weight)
    assert counter.get_total_flops() == 5 * 8 * 64


def test_bad_arguments(device):
    x, weight, _ = factors(device, BF16, (5, 64), (8, 64))
    cut = sparse.CompressedTensor(weight.values, weight.metadata[..., :64], 8, 64)
    messages = [
        message(sparse.linear, x, x, kind=TypeError),
        message(sparse.linear, x[:, :60], weight),
        message(sparse.linear, x.half(), weight),
        message(sparse.linear, x, cut),
        message(sparse.linear, x, sparse.CompressedTensor(weight.values, weight.metadata, 65, 64)),
        message(sparse.linear, x, weight, x[0]),
        message(sparse.linear, x, weight, alpha=x[:, :8]),
        message(sparse.linear, x, weight, residual=x),
        message(sparse.linear, x, weight, out_dtype=torch.int8, kind=ValueError),
        message(sparse.linear, x, weight, upper_bound=6.0, kind=ValueError),
        message(sparse.linear, x, weight, activation="relu", gelu_scale=2.0, kind=ValueError),
        message(sparse.linear, x, weight, algorithm="cublas", kind=ValueError),
    ]
    assert_expected_inline(
        "\n".join(messages),
        """\
hpc_ops.sparse.linear: expected `weight` to come from sparse.compress, got Tensor
hpc_ops.sparse.linear: expected `input` to end in size 64, since `weight` has shape [8, 64], got shape [5, 60]
hpc_ops.sparse.linear: expected `input` to have dtype torch.bfloat16, got torch.float16
hpc_ops.sparse.linear: expected `weight.metadata` to have shape [1, 1, 128], got [1, 1, 64]
hpc_ops.sparse.linear: expected `weight.values` to have shape [1, 2, 4, 64, 8], got [1, 1, 4, 64, 8]
hpc_ops.sparse.linear: expected `bias` to have shape [8], got [64]
hpc_ops.sparse.linear: expected `alpha` to have shape [8], got [5, 8]
hpc_ops.sparse.linear: expected `residual` to have shape [5, 8], got [5, 64]
hpc_ops.sparse.linear: expected `out_dtype` to be one of torch.bfloat16, torch.float32, got torch.int8
hpc_ops.sparse.linear: expected `activation` to be 'relu', to go with `threshold` or `upper_bound`, got None
hpc_ops.sparse.linear: expected `activation` to be 'gelu' or 'gelu_tanh', to go with `gelu_scale`, got 'relu'
hpc_ops.sparse.linear: expected `algorithm` to be one of 'dense', 'mma', 'streamed', 'wgmma', got 'cublas'""",
    )


def test_schemas():
    names = "prune", "first_fault", "compress", "gather", "expand", "linear"
    schemas = [
        str(getattr(torch.ops.hpc_ops, f"sparse24_{name}").default._schema) for name in names
    ]
    assert_expected_inline(
        "\n".join(schemas),
        """\
hpc_ops::sparse24_prune(Tensor weight, str pattern, bool in_tiles) -> Tensor
hpc_ops::sparse24_first_fault(Tensor weight, str pattern) -> Tensor
hpc_ops::sparse24_compress(Tensor weight, str pattern, bool prunes) -> (Tensor, Tensor)
hpc_ops::sparse24_gather(Tensor dense, Tensor metadata, str pattern) -> Tensor
hpc_ops::sparse24_expand(Tensor values, Tensor metadata, SymInt rows, SymInt columns) -> Tensor
hpc_ops::sparse24_linear(Tensor input, Tensor values, Tensor metadata, Tensor? bias, Tensor? residual, Tensor? alphas, Tensor? betas, SymInt rows, SymInt columns, float alpha, float beta, str? activation, float threshold, float? upper_bound, float gelu_scale, ScalarType out_dtype, str? algorithm) -> Tensor""",
    )
