"""Runs the samples and error inputs of torch's own OpInfo database against a drop-in.

Importing the database takes seconds, so mark the tests that use it `slow`.
"""

from functools import cache

import pytest
import torch

from tests.contract.case import Call, Case
from tests.contract.memory import twin
from tests.contract.trial import Trial, noting


@cache
def _database():
    # The import forbids any later assignment to a torch.backends flag, unless inside this.
    with getattr(torch.backends, "__allow_nonbracketed_mutation")():
        from torch.testing._internal.common_methods_invocations import op_db
    return op_db


def _opinfo(name, variant):
    (info,) = (op for op in _database() if (op.name, op.variant_test_name) == (name, variant))
    return info


def _call(sample):
    return Call(sample.input, *sample.args, **sample.kwargs)


def calls_of(name, device, dtype):
    """The OpInfo's samples, for a test that judges them in its own way."""
    samples = _opinfo(name, "").sample_inputs(device, dtype, requires_grad=True)
    calls = [_call(sample) for sample in samples]
    assert calls
    return calls


def check_samples(name, ours, device, dtype, *, variant="", keep=None, **case_options):
    """Judges values and gradients on each sample of the OpInfo, such as "nn.functional.gelu".

    `keep(sample)` selects samples. `case_options` are those of Case, such as `mutates`.
    """
    info = _opinfo(name, variant)
    case = Case(name, None, ours, **{"stock": info.op, **case_options})
    samples = info.sample_inputs(device, dtype, requires_grad=dtype.is_floating_point)
    samples = [sample for sample in samples if keep is None or keep(sample)]
    assert samples
    for sample in samples:
        with noting(sample.summary()):
            trial = Trial(case, _call(sample).map(twin))
            trial.assert_same_strides(trial.check())


def check_errors(name, ours, device, *, variant="", keep=None):
    """Each input that torch refuses is refused, with the same type of exception."""
    errors = _opinfo(name, variant).error_inputs(device)
    errors = [error for error in errors if keep is None or keep(error.sample_input)]
    assert errors
    for error in errors:
        call = _call(error.sample_input)
        with noting(error.sample_input.summary()), pytest.raises(error.error_type):
            ours(*call.args, **call.kwargs)
