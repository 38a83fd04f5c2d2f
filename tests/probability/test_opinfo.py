import pytest
import torch

import hpc_ops
from tests.contract.opinfo import check_samples

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", ["softmax", "log_softmax", "nn.functional.cross_entropy"])
def test_samples(device, name, dtype):
    check_samples(name, getattr(hpc_ops, name.rpartition(".")[2]), device, dtype)


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_samples_with_dtype(device, name):
    # They ask for fp64, which has no kernel.
    with hpc_ops.settings(strict=False):
        check_samples(name, getattr(hpc_ops, name), device, torch.float32, variant="with_dtype")
