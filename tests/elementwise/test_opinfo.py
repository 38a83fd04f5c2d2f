import pytest
import torch

import hpc_ops
from tests.contract import FLOATS
from tests.contract.opinfo import check_errors, check_samples

pytestmark = pytest.mark.slow

DROP_INS = {
    "nn.functional.relu": hpc_ops.relu,
    "sigmoid": hpc_ops.sigmoid,
    "nn.functional.gelu": hpc_ops.gelu,
    "nn.functional.silu": hpc_ops.silu,
    "add": hpc_ops.add,
    "transpose_copy": hpc_ops.transpose_copy,
    "fill": lambda x, value: hpc_ops.fill_(x.clone(), value),
}


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", DROP_INS)
def test_samples(device, name, dtype):
    check_samples(name, DROP_INS[name], device, dtype)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_dropout_samples(device, dtype):
    def holds(result, x, p=0.5, training=True):
        scaled = x.float() * (1 / (1 - p) if p < 1 else 0) if training else x
        kept = result != 0 if training and p else True
        torch.testing.assert_close(result, (scaled * kept).to(dtype))

    check_samples("nn.functional.dropout", hpc_ops.dropout, device, dtype, stock=None, holds=holds)


def test_errors(device):
    check_errors("nn.functional.gelu", hpc_ops.gelu, device)
