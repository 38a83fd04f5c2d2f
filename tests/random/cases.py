import math

import torch

from hpc_ops import random
from tests.contract import Call, Case

SHAPE = (37, 531)


def assert_moments(values, mean, std):
    values, error = values.detach().double(), 6 * std / math.sqrt(values.numel())
    assert abs(values.mean() - mean) < error
    assert abs(values.std() - std) < error


def is_uniform(result, x, low, high):
    assert result is x
    assert low <= x.min() and x.max() < high
    assert_moments(x, (low + high) / 2, (high - low) / math.sqrt(12))


def is_normal(result, x, mean, std):
    assert result is x
    assert_moments(x, mean, std)


def is_log_normal(result, x, mean, std):
    assert result is x
    assert_moments(x.double().log(), mean, std)


def has_even_bits(result, x):
    assert result is x
    for bit in range(32):
        assert_moments(x >> bit & 1, 0.5, 0.5)


def is_poisson(counts, rates):
    assert (counts.shape, counts.dtype) == (rates.shape, rates.dtype)
    assert torch.equal(counts, counts.round().abs())
    assert_moments((counts.double() - rates.double()) / rates.double().sqrt(), 0, 1)


def filling(function, holds, *parameters):
    def inputs(make):
        return Call(make(*SHAPE), *parameters)

    return Case(function.__name__, inputs, function, holds=holds, mutates=[0])


CASES = [
    filling(random.uniform_, is_uniform, -1, 3),
    filling(random.normal_, is_normal, 0.5, 2),
    filling(random.log_normal_, is_log_normal, -1, 0.5),
    Case(
        "bits_",
        lambda make: Call(make.integers(0, 1, *SHAPE, dtype=torch.int32)),
        random.bits_,
        holds=has_even_bits,
        mutates=[0],
        dtypes=(torch.float32,),  # Unused: the tensor is int32.
    ),
    Case(
        "poisson", lambda make: Call(1 + 10 * make(*SHAPE).abs()), random.poisson, holds=is_poisson
    ),
]
