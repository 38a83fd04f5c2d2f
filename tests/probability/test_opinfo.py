import pytest
import torch
import torch.nn.functional as F

import hpc_ops
from hpc_ops.profiling.accuracy import assert_accurate
from tests.contract import HALVES, Call, Case
from tests.contract.opinfo import check_samples
from tests.contract.trial import Trial, run

pytestmark = pytest.mark.slow

OPINFOS = {
    "softmax": "softmax",
    "log_softmax": "log_softmax",
    "cross_entropy": "nn.functional.cross_entropy",
}


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", OPINFOS)
def test_samples(device, name, dtype):
    check_samples(OPINFOS[name], getattr(hpc_ops, name), device, dtype)


@pytest.mark.parametrize("name", OPINFOS)
def test_fp32_samples_together(device, name):
    """A sample may be one number whose terms cancel, and stock's error on it then says nothing."""
    ours = getattr(hpc_ops, name)
    case, triples = Case(name, None, ours, getattr(F, name)), {}

    def collect(_, *args, **kwargs):
        trial = Trial(case, Call(*args, **kwargs))
        for key, value in run(ours, trial.call, upstream=trial.upstream).values.items():
            stock, exact = trial.stock.values[key], trial.exact.values[key]
            assert value.shape == stock.shape
            triples.setdefault(key, []).append((value.flatten(), stock.flatten(), exact.flatten()))

    check_samples(OPINFOS[name], ours, device, torch.float32, stock=None, holds=collect)
    for key, values in triples.items():
        assert_accurate(*map(torch.cat, zip(*values, strict=True)), key)


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_samples_with_dtype(device, name):
    # They ask for fp64, which has no kernel.
    with hpc_ops.settings(strict=False):
        check_samples(name, getattr(hpc_ops, name), device, torch.float32, variant="with_dtype")
