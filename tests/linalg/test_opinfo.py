"""torch's own samples. They are too small for statistics of rounding, so torch's tolerances judge."""

import pytest
import torch

import hpc_ops
from hpc_ops import linalg
from tests.contract.memory import twin
from tests.contract.opinfo import calls_of
from tests.contract.trial import noting, outputs_of, run
from tests.linalg.matrices import DTYPES


def on_cpu(function):
    def moved(A, *, pivot=True):
        result = function(A.cpu() if pivot else A, pivot=pivot)
        return type(result)([value.to(A.device) for value in result])

    return moved


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", linalg.__all__)
def test_samples(device, name, dtype):
    module = torch if name == "cholesky_solve" else torch.linalg
    calls = calls_of(name if module is torch else f"linalg.{name}", device, dtype)
    tolerance = torch.finfo(dtype).eps ** 0.5
    function = getattr(module, name)
    if dtype.is_complex and name.startswith("lu_factor"):
        function = on_cpu(function)  # On CUDA, torch's complex pivots are not always LAPACK's.
    for call in calls:
        stock = run(function, call.map(twin))
        is_empty = any(tensor.numel() == 0 for tensor in call.tensors().values())
        shapes = [list(tensor.shape) for tensor in call.tensors().values()]
        with noting((shapes, call.kwargs)), hpc_ops.settings(strict=not is_empty):
            ours = run(getattr(linalg, name), call.map(twin), upstream=stock.upstream)
            assert type(ours.result) is type(stock.result)
            for key, expected in stock.values.items():
                scale = expected.abs().max().item() if expected.numel() else 0
                error = tolerance * scale * (expected.dtype == dtype)
                torch.testing.assert_close(ours.values[key], expected, rtol=0, atol=error)
            if not is_empty:
                first, expected = (outputs_of(each.result)[0] for each in (ours, stock))
                assert first.is_contiguous() or not expected.is_contiguous()
