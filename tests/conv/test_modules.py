import copy

import pytest
import torch
from expecttest import assert_expected_inline

import hpc_ops
from tests.contract import Make
from tests.nn.judging import assert_like_stock


@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
@pytest.mark.parametrize("padding", [2, "same", "valid"])
@pytest.mark.parametrize("dims", [1, 2])
def test_a_converted_layer_pads_as_before(dims, padding, mode, device):
    kernel, size = (3, 4)[-dims:], (7, 9)[-dims:]
    kind = getattr(torch.nn, f"Conv{dims}d")
    stock = kind(4, 6, kernel, padding=padding, groups=2, padding_mode=mode).to(device, torch.half)
    ours = copy.deepcopy(stock)
    hpc_ops.convert(ours, verbose=False)
    assert type(ours) is getattr(hpc_ops.nn, kind.__name__)
    assert_like_stock(ours, stock, Make(device, torch.half)(2, 4, *size))


def test_a_separable_layer_is_two_convolutions(device):
    options = {"depth_multiplier": 2, "depthwise_activation": "silu", "activation": "gelu"}
    ours = hpc_ops.nn.DepthwiseSeparableConv2d(4, 6, 3, 2, 1, **options).to(device, torch.half)
    first, second = torch.nn.Conv2d(4, 8, 3, 2, 1, groups=4), torch.nn.Conv2d(8, 6, 1)
    stock = torch.nn.Sequential(first, torch.nn.SiLU(), second, torch.nn.GELU())
    first.load_state_dict(ours.depthwise.state_dict())
    second.load_state_dict(ours.pointwise.state_dict())
    assert_like_stock(ours, stock.to(device, torch.half), Make(device, torch.half)(2, 4, 9, 8))


def test_a_separable_layers_state_dict_keeps_its_names():
    layer = hpc_ops.nn.DepthwiseSeparableConv2d(4, 6, 3)
    shapes = {name: [*tensor.shape] for name, tensor in layer.state_dict().items()}
    assert_expected_inline(
        str(shapes),
        """{'depthwise.weight': [4, 1, 3, 3], 'pointwise.weight': [6, 4, 1, 1], 'pointwise.bias': [6]}""",
    )


def test_a_layer_adds_its_residual_before_the_activation(device):
    make = Make(device, torch.float32)
    layer = hpc_ops.nn.Conv1d(4, 6, 3, activation="relu", device=device)
    assert repr(layer).endswith("activation='relu')")
    assert not layer(make(2, 4, 9), residual=make(2, 6, 7) - 100).any()


def test_new_weights_are_used_after_a_forward_pass(device):
    x = Make(device, torch.float32)(2, 3, 9, 9)
    layer, other = (hpc_ops.nn.Conv2d(3, 8, 3, device=device) for _ in range(2))
    layer(x)
    layer.load_state_dict(other.state_dict())
    assert torch.equal(layer(x), other(x))


def test_bad_arguments_are_refused_when_a_layer_is_built():
    with pytest.raises(ValueError, match="Conv2d: expected `activation` to be one of"):
        hpc_ops.nn.Conv2d(4, 6, 3, activation="tanh")
    with pytest.raises(ValueError, match="expected `depth_multiplier` to be positive, got 0"):
        hpc_ops.nn.DepthwiseSeparableConv2d(4, 6, 3, depth_multiplier=0)
