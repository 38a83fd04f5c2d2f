import pytest

import hpc_ops
from tests.contract.case import FLOATS
from tests.contract.opinfo import check_errors, check_samples

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_batch_norm(dtype, device):
    for tracked, mutates in ((True, (1, 2)), (False, ())):
        check_samples(
            "nn.functional.batch_norm",
            hpc_ops.batch_norm,
            device,
            dtype,
            keep=lambda sample, tracked=tracked: (sample.args[0] is not None) == tracked,
            mutates=mutates,
        )


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_group_norm(dtype, device):
    check_samples("nn.functional.group_norm", hpc_ops.group_norm, device, dtype)


def test_group_norm_errors(device):
    check_errors("nn.functional.group_norm", hpc_ops.group_norm, device)
