import copy
import weakref

import pytest
import torch
from expecttest import assert_expected_inline
from torch import nn

import hpc_ops
from hpc_ops import quant
from tests.quant.formula import assert_same_parts, relative_error

# What rounding a normal matrix costs, a little over: in the weights, and in the inputs too.
ERRORS = {"w8a8": 0.03, "fp8": 0.09, "w8a16": 0.02, "w4a16": 0.2}


def mlp(device, dtype=torch.bfloat16):
    layers = hpc_ops.nn.Linear(128, 200, activation="gelu"), nn.Linear(200, 50, bias=False)
    return nn.Sequential(*layers).to(device, dtype)


@pytest.mark.parametrize("scheme", ERRORS)
def test_a_quantized_model_computes_and_frees_its_weights(scheme, device):
    model, x = mlp(device), torch.randn(17, 128, device=device).bfloat16()
    with torch.no_grad():
        dense = model(x)
    weight, bias, seen = weakref.ref(model[0].weight), model[0].bias, []
    model[1].register_forward_hook(lambda *_: seen.append(1))
    report = quant.quantize_model(model, scheme)
    assert weight() is None and [*model.parameters()] == [bias]
    assert 0 < relative_error(model(x), dense) < ERRORS[scheme] and seen
    assert report.quantized_bytes == sum(layer.weight.nbytes for layer in model)
    assert all(0 < layer.error < ERRORS[scheme] for layer in report.layers)


@pytest.mark.parametrize("scheme", ["fp8", "w4a16"])
def test_casts_copies_and_moves_keep_the_bits(scheme, device):
    model = mlp("cpu", torch.float32)
    quant.quantize_model(model, scheme)
    moved = copy.deepcopy(model).to(device, torch.bfloat16)
    assert moved[1].weight.dtype == moved[0].bias.dtype == torch.bfloat16
    x = torch.randn(3, 128)
    assert relative_error(moved(x.to(device, torch.bfloat16)).cpu(), model(x)) < 0.05
    assert_same_parts(moved.float()[0].weight, model[0].weight)


def test_the_report_says_what_was_left_and_why():
    class Gated(nn.Linear):
        pass

    torch.manual_seed(0)
    parts = {"embed": nn.Embedding(10, 64), "head": nn.Linear(64, 10), "gated": Gated(8, 8)}
    parts |= {name: nn.Linear(64, 256) for name in ("plain", "spared", "broken")}
    model = nn.ModuleDict(parts | {"again": parts["plain"]})
    model.head.weight = model.embed.weight
    model.broken.weight.data[0, 0] = float("nan")
    assert_expected_inline(
        str(quant.quantize_model(model, "w4a16", skip="spared")),
        """\
hpc_ops.quant: w4a16 on 1 of 5 linear layers, 65.5 kB -> 9.5 kB
  plain        256 x 64   65.5 kB ->    9.5 kB  error 6.62%
  head is left: its weight is tied to `embed.weight`
  gated is left: it is a Gated, whose own behaviour would be lost
  spared is left: it is covered by `skip`
  broken is left: its weight holds NaN or infinity""",
    )
    assert type(model.head) is nn.Linear and type(model.again) is quant.Linear


@pytest.mark.parametrize(
    "options", [{"scheme": "w2"}, {"skip": "3"}, {"granularity": 7}, {"symmetric": False}], ids=str
)
def test_a_refused_call_changes_nothing(options):
    model = mlp("cpu")
    with pytest.raises(ValueError, match=next(iter(options))):
        quant.quantize_model(model, **{"scheme": "fp8"} | options)
    assert not any(isinstance(layer, quant.Linear) for layer in model)


def test_torchs_encoder_calls_its_quantized_layers():
    layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 1).eval(), torch.randn(2, 5, 32)
    mask = torch.zeros(2, 5, dtype=torch.bool)
    dense = model(x, src_key_padding_mask=mask)
    assert len(quant.quantize_model(model, "w8a16").layers) == 2
    with torch.no_grad():
        assert 0 < relative_error(model(x, src_key_padding_mask=mask), dense) < ERRORS["w8a16"]


@pytest.mark.parametrize("scheme", ["w8a8", "w4a16"])
def test_an_adapter_trains_below_frozen_layers(scheme, device):
    model, x = mlp(device), torch.randn(32, 128, device=device).bfloat16()
    grads = []
    for quantized in (False, True):
        if quantized:
            quant.quantize_model(model, scheme)
        adapter = x.new_zeros(128, 128, requires_grad=True)
        grads += torch.autograd.grad(model(x + x @ adapter).sum(), adapter)
    assert relative_error(*grads) < ERRORS[scheme]


def test_a_state_dict_loaded_after_a_call_is_used(device):
    x = torch.randn(3, 64, device=device)
    source = quant.Linear.from_float(nn.Linear(64, 8, device=device), "fp8", input_format="fp8")
    layer = quant.Linear(64, 8, device=device, format="fp8", input_format="fp8")
    assert not layer(x).any()
    layer.load_state_dict(source.state_dict())
    assert torch.equal(layer(x), source(x))
    other = quant.Linear(64, 8, device=device, format="fp8_e5m2")
    with pytest.raises(RuntimeError, match=r"`layout` .* to be \[1, 3, 1, 0, 64\], got \[1, 2,"):
        other.load_state_dict(source.state_dict())
    assert not other.codes.any()


def test_a_state_dict_of_version_1_loads():
    state = {
        "codes": torch.tensor([[0x80, 0x88, 0x81, 0x88, 0x8F] + [0x88] * 11], dtype=torch.uint8),
        "scale_bits": torch.tensor([[0x3F000000]], dtype=torch.int32),
        "layout": torch.tensor([1, 1, 1, 0, 3], dtype=torch.int32),
    }
    layer = quant.Linear(3, 1, False, format="int4")
    layer.load_state_dict(state)
    assert layer.weight.dequantize().tolist() == [[-4, -3.5, 3.5]]


@pytest.mark.slow
def test_compiled_models(device):
    torch.compiler.reset()
    model = mlp(device)
    quant.quantize_model(model, "fp8", skip="1")
    quant.quantize_model(model, "w4a16")
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
    with torch.no_grad():
        for rows in (5, 33):
            x = torch.randn(rows, 128, device=device).bfloat16()
            assert torch.equal(compiled(x), model(x))


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", ERRORS)
def test_a_graph_replays_with_new_inputs_and_loaded_weights(scheme, device, tmp_path):
    model, other = mlp(device), mlp(device)
    for each in (model, other):
        quant.quantize_model(each, scheme)
    quant.save(other, tmp_path / "other")
    x, graph = torch.randn(4, 128, device=device).bfloat16(), torch.cuda.CUDAGraph()
    with torch.no_grad():
        model(x)
        with torch.cuda.graph(graph):
            out = model(x)
        x.normal_()
        quant.load(model, tmp_path / "other")
        graph.replay()
        assert torch.equal(out, other(x))
