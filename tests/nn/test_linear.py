import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

import hpc_ops
from tests.contract.case import Make
from tests.nn.judging import assert_like_stock

STOCK_ACTIVATIONS = {None: lambda x: x, "gelu": F.gelu, "silu": F.silu, "sigmoid": torch.sigmoid}


class Unfused(torch.nn.Linear):
    activation = None

    def forward(self, x, residual=None):
        total = super().forward(x)
        return STOCK_ACTIVATIONS[self.activation](total if residual is None else total + residual)


def twins(device, activation=None):
    stock = Unfused(72, 136, device=device, dtype=torch.bfloat16)
    stock.activation = activation
    ours = hpc_ops.nn.Linear(72, 136, device=device, dtype=torch.bfloat16, activation=activation)
    ours.load_state_dict(stock.state_dict())
    return ours, stock


@pytest.mark.parametrize("with_residual", [False, True])
@pytest.mark.parametrize("activation", STOCK_ACTIVATIONS)
def test_fusions(activation, with_residual, device):
    make = Make(device, torch.bfloat16)
    residual = make(3, 50, 136) if with_residual else None
    assert_like_stock(*twins(device, activation), make(3, 50, 72), residual=residual)


def test_it_is_one_op_in_an_exported_program(device):
    make = Make(device, torch.bfloat16)
    ours, _ = twins(device, "gelu")
    x, residual = make(5, 72), make(5, 136)
    program = torch.export.export(ours, (x,), {"residual": residual})
    ops = [node.target for node in program.graph.nodes if hasattr(node.target, "_schema")]
    assert ops == [torch.ops.hpc_ops.linear.default]
    assert torch.equal(program.module()(x, residual=residual), ours(x, residual=residual))


def test_fp32_weights_under_autocast(device):
    ours, stock = (module.float() for module in twins(device, "gelu"))
    with torch.autocast(device, torch.bfloat16):
        assert_like_stock(ours, stock, Make(device, torch.float32)(50, 72))


def test_a_seed_gives_torchs_initial_weights():
    weights = []
    for nn in (hpc_ops.nn, torch.nn):
        torch.manual_seed(0)
        weights.append(nn.Linear(5, 7).state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_the_activation_is_shown():
    assert_expected_inline(
        repr(hpc_ops.nn.Linear(2, 3, activation="silu")),
        """Linear(in_features=2, out_features=3, bias=True, activation='silu')""",
    )


def test_an_unknown_activation_is_refused_at_construction():
    with pytest.raises(ValueError, match=r"nn\.Linear: expected `activation` .*, got 'swish'"):
        hpc_ops.nn.Linear(2, 3, activation="swish")
