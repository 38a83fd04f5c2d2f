"""torch's own samples, and seeded random shapes and layouts."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import hpc_ops
from tests.contract import FLOATS, Make
from tests.contract.memory import offset, sliced, stepped, transposed
from tests.contract.opinfo import check_samples
from tests.contract.trial import Trial
from tests.gemm import cases

SIDES = st.sampled_from([1, 2, 7, 8, 17, 50, 63, 64, 65, 128, 136, 257])
LAYOUTS = st.sampled_from([lambda tensor: tensor, transposed, sliced, stepped, offset])
DTYPES = st.sampled_from(FLOATS)
BATCHES = st.sampled_from([(), (1,), (3,), (2, 1), (2, 3), (1, 1)])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    "name", ["nn.functional.linear", "matmul", "mm", "addmm", "bmm", "baddbmm"]
)
def test_opinfo_samples(name, dtype, device):
    check_samples(name, getattr(hpc_ops, name.rpartition(".")[2]), device, dtype)


def _check(data, case, device):
    call = case.inputs(Make(device, data.draw(DTYPES)))
    Trial(case, call.map(lambda tensor: data.draw(LAYOUTS)(tensor))).check()


@given(data=st.data(), batch=BATCHES, m=SIDES, n=SIDES, k=SIDES)
def test_linear_in_any_shape_and_layout(device, data, batch, m, n, k):
    options = st.fixed_dictionaries(
        {
            "bias": st.booleans(),
            "residual": st.booleans(),
            "activation": st.sampled_from([None, *cases.ACTIVATIONS]),
        }
    )
    _check(
        data, cases.linear("drawn", cases.layer((*batch, m), n, k, **data.draw(options))), device
    )


@given(data=st.data(), left=BATCHES, right=BATCHES, m=SIDES, n=SIDES, k=SIDES)
def test_matmul_in_any_shape_and_layout(device, data, left, right, m, n, k):
    _check(data, cases.matmul("drawn", cases.shaped((*left, m, k), (*right, k, n))), device)


@given(data=st.data(), m=SIDES, n=SIDES, k=SIDES)
def test_addmm_in_any_shape_and_layout(device, data, m, n, k):
    added = data.draw(st.sampled_from([(), (1,), (n,), (1, n), (m, 1), (m, n)]))
    beta, alpha = (data.draw(st.sampled_from([1, 0, -2, 0.5])) for _ in range(2))
    inputs = cases.shaped(added, (m, k), (k, n), beta=beta, alpha=alpha)
    _check(data, cases.addmm("drawn", inputs), device)


@given(data=st.data(), batch=st.sampled_from([1, 3, 70]), m=SIDES, n=SIDES, k=SIDES)
def test_baddbmm_in_any_shape_and_layout(device, data, batch, m, n, k):
    added = data.draw(st.sampled_from([(), (n,), (m, n), (batch, 1, n), (batch, m, n)]))
    beta, alpha = (data.draw(st.sampled_from([1, 0, -2, 0.5])) for _ in range(2))
    inputs = cases.shaped(added, (batch, m, k), (batch, k, n), beta=beta, alpha=alpha)
    _check(data, cases.baddbmm("drawn", inputs), device)
