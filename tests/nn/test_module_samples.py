"""torch's own module samples, for every class in hpc_ops.nn that has a torch namesake."""

import copy
import inspect
import pickle
from functools import cache

import pytest
import torch

import hpc_ops
from hpc_ops.models.conversion import counterparts
from tests.contract.case import FLOATS, Call
from tests.contract.trial import noting
from tests.nn.judging import assert_like_stock, randomized

COUNTERPARTS = counterparts()


@cache
def _database():
    # The import forbids any later assignment to a torch.backends flag, unless inside this.
    with getattr(torch.backends, "__allow_nonbracketed_mutation")():
        from torch.testing._internal.common_modules import module_db
    return {info.module_cls: info for info in module_db}


def for_each(classes):
    return pytest.mark.parametrize("stock_class", classes, ids=lambda kind: kind.__name__)


def samples_of(stock_class, device, dtype):
    if stock_class not in _database():
        pytest.skip("torch has no samples for it")
    info = _database()[stock_class]
    samples = info.module_inputs_func(info, device, dtype, requires_grad=True, training=True)
    assert samples
    return samples


def construct(kind, sample):
    return kind(*sample.constructor_input.args, **sample.constructor_input.kwargs)


def test_the_first_three_have_counterparts():
    for name in ("Linear", "LayerNorm", "RMSNorm"):
        assert COUNTERPARTS[getattr(torch.nn, name)] is getattr(hpc_ops.nn, name)


@for_each(COUNTERPARTS)
def test_the_constructor_takes_torchs_arguments(stock_class):
    ours, stock = (
        [(p.name, p.kind, p.default) for p in inspect.signature(kind).parameters.values()]
        for kind in (COUNTERPARTS[stock_class], stock_class)
    )
    assert ours[: len(stock)] == stock
    assert all(kind is inspect.Parameter.KEYWORD_ONLY for _, kind, _ in ours[len(stock) :])


@pytest.mark.slow
@for_each(COUNTERPARTS)
def test_a_converted_module_is_like_a_constructed_one(stock_class):
    for sample in samples_of(stock_class, "cpu", torch.float32):
        constructed = construct(COUNTERPARTS[stock_class], sample)
        converted = construct(stock_class, sample)
        stock_repr = repr(converted)
        constructed.load_state_dict(converted.state_dict())
        hpc_ops.convert(converted, dropout=True, verbose=False)
        converted = pickle.loads(pickle.dumps(converted))
        assert type(converted) is type(constructed)
        assert repr(converted) == repr(constructed) == stock_repr
        for name in vars(constructed).keys() - vars(converted).keys():
            assert getattr(converted, name) == getattr(constructed, name)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@for_each([torch.nn.Linear, torch.nn.LayerNorm, torch.nn.RMSNorm])
def test_values_and_gradients(stock_class, dtype, device):
    has_kernel = (stock_class, dtype) != (torch.nn.Linear, torch.float32)
    for sample in samples_of(stock_class, device, dtype):
        stock = randomized(construct(stock_class, sample)).to(device, dtype)
        if stock_class is torch.nn.RMSNorm and stock.eps is None:
            stock.eps = torch.finfo(torch.float32).eps  # The default differs in double precision.
        ours = copy.deepcopy(stock)
        hpc_ops.convert(ours, verbose=False)
        call = Call(*sample.forward_input.args, **sample.forward_input.kwargs)
        with noting(sample.desc), hpc_ops.settings(strict=has_kernel):
            assert_like_stock(ours, stock, *call.args, **call.kwargs)
