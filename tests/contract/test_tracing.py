"""The registered ops: their schemas, fakes and autograd formulas, alone and when compiled."""

import pytest
import torch

from tests.contract.discovery import for_each_case
from tests.contract.trial import OpRecorder, Trial, noting, on_kernels


def _opcheck(case, dtype, device, utilities):
    trial = Trial.of(case, device, dtype)
    with on_kernels(case, dtype):
        with OpRecorder() as recorder:
            trial.check(poison=False)
        for op, args in recorder.calls.items():
            with noting(op):
                torch.library.opcheck(op, args, test_utils=utilities)


@for_each_case("opcheck")
def test_opcheck(case, dtype, device):
    _opcheck(case, dtype, device, ("test_schema", "test_autograd_registration", "test_faketensor"))


@pytest.mark.slow
@for_each_case("compile")
def test_compile_opcheck(case, dtype, device):
    _opcheck(case, dtype, device, ("test_aot_dispatch_dynamic",))


@pytest.mark.slow
@for_each_case("compile")
def test_compile(case, dtype, device):
    torch.compiler.reset()
    backend = case.backend if case.backend and device == "cuda" else "aot_eager"
    compiled = torch.compile(case.ours, backend=backend, fullgraph=True, dynamic=True)
    trial = Trial.of(case, device, dtype)
    # Donated buffers would forbid `retain_graph`.
    with on_kernels(case, dtype), torch._functorch.config.patch(donated_buffer=False):
        trial.assert_same_strides(trial.check(compiled, poison=False))
