"""Every plan against a stable sort, bit for bit."""

import random
from math import inf, nan

import pytest
import torch

import hpc_ops

pytestmark = pytest.mark.gpu
DTYPES = (torch.bfloat16, torch.float16, torch.float32)


@pytest.fixture(autouse=True)
def strict():
    torch.manual_seed(0)
    with hpc_ops.settings(strict=True):
        yield


def bits(tensor):
    return tensor.view(torch.int32 if tensor.itemsize == 4 else torch.int16)


def check(x, k, dim=-1):
    # CUDA's radix sort tells NaNs apart by their bits, so they are given one pattern first.
    plain = torch.where(x.isnan(), nan, x.float() + 0.0)
    plans, verdicts = hpc_ops.candidates(hpc_ops.topk, x, k, dim), {}
    for largest in (True, False):
        expected = plain.argsort(dim=dim, descending=largest, stable=True).narrow(dim, 0, k)
        expected_bits = bits(x).gather(dim, expected)
        for plan in plans:
            values, indices = hpc_ops.topk(x, k, dim, largest, algorithm=plan.name)
            agree = (indices == expected) & (bits(values) == expected_bits)
            verdicts[f"{plan.name}, {largest=}"] = agree.all()
    passed = torch.stack([*verdicts.values()]).tolist()
    wrong = [name for name, right in zip(verdicts, passed, strict=True) if not right]
    assert not wrong, f"{x.shape}, {x.stride()}, {k=}, {dim=}"


def hard_rows(width, dtype):
    normal = torch.randn(width, device="cuda")
    info = torch.finfo(dtype)
    subnormal = info.smallest_normal * info.eps
    specials = [nan, -nan, inf, -inf, 0.0, -0.0, info.max, info.min, subnormal, -subnormal]

    def drawn_from(choices):
        return torch.tensor(choices, device="cuda")[torch.randint(len(choices), (width,))]

    rows = [
        normal,
        normal.sort().values,
        normal.sort(descending=True).values,
        normal.round(),
        normal.where(normal > 3, -inf),
        normal.where(normal > -2, nan),
        1 + info.eps * torch.randint(300, (width,), device="cuda"),
        drawn_from(specials),
        drawn_from([0.0, -0.0]),
        drawn_from([0.0, subnormal, -subnormal]),
        *(torch.full_like(normal, constant) for constant in (1.0, nan, inf, -inf)),
    ]
    patterns = bits(torch.empty(1, width, device="cuda", dtype=dtype))
    limits = torch.iinfo(patterns.dtype)
    return torch.cat(
        [torch.stack(rows).to(dtype), patterns.random_(limits.min, limits.max).view(dtype)]
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "width", [1, 31, 33, 128, 257, 1024, 1025, 4096, 16383, 16384, 50257, 300000]
)
def test_hard_rows(width, dtype):
    x = hard_rows(width, dtype)
    for k in {min(k, width) for k in (1, 2, 3, 8, 50, 333, 1024)}:
        check(x, k)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [100, 3000, 40000])
@pytest.mark.parametrize("k", [5, 20])
def test_layouts(k, width, dtype):
    x = hard_rows(width, dtype)
    for offset in range(1, 8):
        check(x[:, offset:], k)
    check(x[:, ::3], k)
    check(x[:, :1].expand(-1, width), k)
    check(x[:1].expand(4, -1), k)
    check(x.t(), k, 0)
    check(x.t().contiguous(), k, 0)
    check(x.t().contiguous().t(), k)
    check(x.view(3, 5, width).transpose(1, 2).contiguous(), k, 1)
    check(x.view(3, 5, width).transpose(0, 1), k)


def test_random_sizes():
    draw = random.Random(0)
    for _ in range(100):
        width = int(2 ** draw.uniform(0, 17))
        k = min(int(2 ** draw.uniform(0, 10)), width)
        check(torch.randn(draw.randint(1, 20), width, device="cuda").to(draw.choice(DTYPES)), k)


@pytest.mark.parametrize("width", [200, 5000, 70000])
def test_unsorted_gives_the_same_elements(width):
    x = hard_rows(width, torch.bfloat16)
    expected = hpc_ops.topk(x, 100).indices.sort().values
    for plan in hpc_ops.candidates(hpc_ops.topk, x, 100):
        values, indices = hpc_ops.topk(x, 100, sorted=False, algorithm=plan.name)
        assert torch.equal(indices.sort().values, expected)
        assert torch.equal(bits(values), bits(x).gather(1, indices))


@pytest.mark.parametrize("width", [20, 2000])
def test_more_slices_than_a_grid_dimension(width):
    check(torch.randn(65537, width, device="cuda", dtype=torch.float16), 3)


@pytest.mark.slow
def test_offsets_beyond_32_bits():
    size = 2**31 + 5000
    if torch.cuda.mem_get_info()[0] < 3 * size:
        pytest.skip("needs 6 GiB")
    flat = torch.zeros(size, device="cuda", dtype=torch.bfloat16)
    flat[-1], flat[2**31], flat[7] = 3, 2, 1
    assert hpc_ops.topk(flat, 5).indices.tolist() == [size - 1, 2**31, 7, 0, 1]
    for width in (100, 5000):
        rows = flat.as_strided((3, width), (2**30, 1)).normal_()
        check(rows, 4)
        check(rows, 2, 0)
