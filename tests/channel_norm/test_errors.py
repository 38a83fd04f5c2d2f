from functools import partial

import pytest
import torch
from expecttest import assert_expected_inline

import hpc_ops
from tests.channel_norm.cases import stock_batch_norm, stock_group_norm


def _refusals(ours, stock, calls):
    """Our messages, after checking that stock torch raises the same types."""
    lines = []
    for call in calls:
        with pytest.raises(Exception) as theirs:
            call(stock)
        with pytest.raises(theirs.type) as error:
            call(ours)
        lines.append(f"{error.typename}: {error.value}")
    return "\n".join(lines)


def test_batch_norm(device):
    ones = partial(torch.ones, device=device)
    x, v = ones(2, 4, 3), ones(4)
    calls = (
        lambda norm: norm(ones(1, 4), v, v, training=True),
        lambda norm: norm(x, v, v, training=True, eps=0.0),
        lambda norm: norm(x, None, None),
        lambda norm: norm(x, v, None, training=True),
        lambda norm: norm(x, ones(5), v, training=True),
        lambda norm: norm(x, v, ones(5)),
        lambda norm: norm(x, v, v, ones(3)),
        lambda norm: norm(x, v, v, v, v.double()),
        lambda norm: norm(x, ones(4, requires_grad=True), v),
        lambda norm: norm(x, v, v, residual=ones(2, 4, 2)),
    )
    assert_expected_inline(
        _refusals(hpc_ops.batch_norm, stock_batch_norm, calls),
        """\
ValueError: hpc_ops.batch_norm: expected `input` to have more than 1 value per channel when training, got [1, 4]
ValueError: hpc_ops.batch_norm: expected `eps` to be positive, got 0.0
RuntimeError: hpc_ops.batch_norm: expected `running_mean` to be a tensor in evaluation mode, got None
ValueError: hpc_ops.batch_norm: expected `running_var` to be a tensor, as the other is, got None
RuntimeError: hpc_ops.batch_norm: expected `running_mean` to have shape [4], got [5]
RuntimeError: hpc_ops.batch_norm: expected `running_var` to have shape [4], got [5]
RuntimeError: hpc_ops.batch_norm: expected `weight` to have shape [4], got [3]
RuntimeError: hpc_ops.batch_norm: expected `bias` to have dtype torch.bfloat16 or torch.float16 or torch.float32, got torch.float64
RuntimeError: hpc_ops.batch_norm: expected `running_mean` to need no gradient, got a tensor that requires grad
RuntimeError: hpc_ops.batch_norm: expected `residual` to broadcast to [2, 4, 3], got [2, 4, 2]""",
    )


def test_group_norm(device):
    ones = partial(torch.ones, device=device)
    calls = (
        lambda norm: norm(ones(4), 2),
        lambda norm: norm(ones(1, 4), 4),
        lambda norm: norm(ones(2, 4), 3),
        lambda norm: norm(ones(2, 4), -2),
        lambda norm: norm(ones(2, 4), 2.0),
        lambda norm: norm(ones(2, 4), 2, ones(1, 4)),
    )
    assert_expected_inline(
        _refusals(hpc_ops.group_norm, stock_group_norm, calls),
        """\
RuntimeError: hpc_ops.group_norm: expected `input` to have at least 2 dimensions, got [4]
ValueError: hpc_ops.group_norm: expected `input` to have more than 1 value per channel, got [1, 4]
RuntimeError: hpc_ops.group_norm: expected `num_groups` to be a positive divisor of 4, got 3
RuntimeError: hpc_ops.group_norm: expected `num_groups` to be a positive divisor of 4, got -2
TypeError: hpc_ops.group_norm: expected `num_groups` to be an int, got float
RuntimeError: hpc_ops.group_norm: expected `weight` to have shape [4], got [1, 4]""",
    )


def test_an_unknown_activation_changes_no_statistics(device):
    mean, var = torch.ones(2, 4, device=device)
    x = torch.randn(3, 4, device=device)
    with pytest.raises(ValueError, match="batch_norm: expected `activation` to be one of"):
        hpc_ops.batch_norm(x, mean, var, training=True, activation="tanh")
    assert mean.tolist() == var.tolist() == [1] * 4
