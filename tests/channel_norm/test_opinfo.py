import pytest

import hpc_ops
from tests.contract.case import FLOATS
from tests.contract.opinfo import check_errors, check_samples

pytestmark = pytest.mark.slow


def _normalizes_a_pair(sample):
    """The result is then 1 and -1 whatever the input, whose gradient is all cancellation."""
    x = sample.input
    return sample.kwargs.get("training") and x.dim() > 1 and x.numel() == 2 * x.shape[1] > 0


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("tracked", [True, False])
def test_batch_norm(tracked, dtype, device):
    def keep(sample):
        if _normalizes_a_pair(sample):  # test_edges.py bounds that gradient by the terms' size
            sample.input = sample.input.detach()
        return (sample.args[0] is not None) == tracked

    name, mutates = "nn.functional.batch_norm", (1, 2) if tracked else ()
    check_samples(name, hpc_ops.batch_norm, device, dtype, keep=keep, mutates=mutates)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_group_norm(dtype, device):
    check_samples("nn.functional.group_norm", hpc_ops.group_norm, device, dtype)


def test_group_norm_errors(device):
    # Empty inputs are accepted, as torch 2.11 accepts them; torch 2.14 refuses them.
    check_errors(
        "nn.functional.group_norm", hpc_ops.group_norm, device, keep=lambda s: s.input.numel()
    )
