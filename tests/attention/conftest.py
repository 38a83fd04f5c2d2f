import pytest
import torch

from hpc_ops.attention.planning import ALGORITHMS


@pytest.fixture(params=[None, *(pytest.param(name, marks=pytest.mark.gpu) for name in ALGORITHMS)])
def algorithm(request):
    """Tests are small, so the default route alone would leave most kernels out."""
    if request.param == "wgmma" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    return request.param
