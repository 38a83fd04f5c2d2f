import pytest

import hpc_ops
from tests.gemm.cases import lacks_kernel


@pytest.fixture
def device(device):
    """Cards other than Hopper leave every product to stock torch, so they cannot be strict."""
    with hpc_ops.settings(strict=device == "cuda" and not lacks_kernel()):
        yield device
