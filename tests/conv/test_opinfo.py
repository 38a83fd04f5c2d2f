import pytest
import torch

import hpc_ops
from tests.contract.case import FLOATS
from tests.contract.opinfo import check_errors, check_samples

pytestmark = pytest.mark.slow
for_both = pytest.mark.parametrize("name", ["conv1d", "conv2d"])


@for_both
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_samples(name, dtype, device):
    check_samples(f"nn.functional.{name}", getattr(hpc_ops, name), device, dtype)


@for_both
def test_errors(name, device):
    # They are in fp64 or integers, which stock torch serves.
    with hpc_ops.settings(strict=False):
        check_errors(f"nn.functional.{name}", getattr(hpc_ops, name), device)


@for_both
def test_errors_in_a_dtype_that_has_kernels(name, device):
    def in_fp32(*args, **kwargs):
        args = (a.float() if getattr(a, "dtype", None) is torch.float64 else a for a in args)
        return getattr(hpc_ops, name)(*args, **kwargs)

    def keep(sample):
        return sample.input.dtype is torch.float64

    check_errors(f"nn.functional.{name}", in_fp32, device, keep=keep)
