"""Which modules `convert` replaces, and what it says of the others."""

import re

import pytest
import torch
from expecttest import assert_expected_inline
from torch import nn

import hpc_ops


def convert(model, **options):
    return hpc_ops.convert(model, verbose=False, **options)


def blocks(count=2):
    return nn.Sequential(*(nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8)) for _ in range(count)))


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def patched():
    layer = nn.Linear(8, 8)
    layer.forward = torch.neg
    return layer


def with_its_own_activation():
    layer = nn.Linear(8, 8)
    layer.activation = "relu"
    return layer


@pytest.mark.filterwarnings("ignore:`torch.jit.trace")
@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: Doubled(8, 8), "a subclass of Linear"),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)), "a subclass of Linear"),
        (lambda: nn.LazyLinear(8), "lazy"),
        (lambda: torch.jit.trace(nn.Linear(8, 8), torch.ones(8)), "TorchScript"),
        (lambda: hpc_ops.nn.Linear(8, 8), "already"),
        (lambda: nn.Embedding(8, 8), "no counterpart"),
        (patched, "`forward` was replaced"),
        (with_its_own_activation, "attribute `activation`"),
    ],
)
def test_modules_that_are_left(build, reason):
    model = nn.Sequential(build())
    kind = type(model[0])
    report = convert(model)
    assert type(model[0]) is kind
    assert report.replaced == []
    assert reason in report.skipped["0"]


def test_a_single_module():
    layer = nn.RMSNorm(8)
    assert convert(layer).replaced == [""]
    assert type(layer) is hpc_ops.nn.RMSNorm


def test_a_shared_module_is_counted_once_and_skipped_under_either_name():
    layer = nn.Linear(8, 8)
    model = nn.Sequential(layer, layer)
    assert convert(model, skip="1").replaced == []
    assert convert(model).replaced == ["0"]


def test_any_namesake_in_hpc_ops_nn_is_picked_up(monkeypatch):
    ours = type("Softsign", (nn.Softsign,), {})
    monkeypatch.setattr(hpc_ops.nn, "Softsign", ours, raising=False)
    model = nn.Sequential(nn.Softsign())
    convert(model)
    assert type(model[0]) is ours


def test_dropout_is_replaced_only_on_request(monkeypatch):
    monkeypatch.setattr(hpc_ops.nn, "Dropout", type("Dropout", (nn.Dropout,), {}), raising=False)
    model = nn.Sequential(nn.Dropout())
    assert "dropout=True" in convert(model).skipped["0"]
    assert convert(model, dropout=True).replaced == ["0"]


@pytest.mark.parametrize(
    ("skip", "replaced"),
    [
        ("0", ["1.0", "1.1"]),
        (nn.LayerNorm, ["0.1", "1.1"]),
        (["0.0", nn.Linear], ["1.0"]),
        (iter(["0.1", "1"]), ["0.0"]),
        ("", []),
    ],
)
def test_skip(skip, replaced):
    model = blocks()
    assert convert(model, skip=skip).replaced == replaced
    ours = [name for name, m in model.named_modules() if m.__module__.startswith("hpc_ops")]
    assert ours == replaced


@pytest.mark.parametrize(
    ("skip", "kind", "message"),
    [
        ("0.2", ValueError, "expected `skip` to hold names from model.named_modules(), got '0.2'"),
        (["0", 1], TypeError, "expected `skip` to hold module names or classes, got int"),
    ],
)
def test_a_bad_skip_changes_nothing(skip, kind, message):
    model = blocks()
    with pytest.raises(kind, match=re.escape(f"hpc_ops.convert: {message}")):
        convert(model, skip=skip)
    assert len(convert(model).replaced) == 4


def test_what_is_not_a_module_is_refused():
    with pytest.raises(TypeError, match=r"expected `model` to be an nn\.Module, got OrderedDict"):
        convert(blocks().state_dict())


def test_torchs_encoder_layer(device):
    options = {"batch_first": True, "device": device, "dtype": torch.bfloat16}
    report = convert(nn.TransformerEncoderLayer(16, 2, 32, **options))
    assert report.replaced == list(report.caveats) == ["linear1", "linear2", "norm1", "norm2"]
    assert "fast path" in report.caveats["norm1"]
    assert "never calls it" in report.skipped["self_attn.out_proj"]
    assert "dropout=True" in report.skipped["self_attn"]
    report = convert(nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, **options))
    assert "self_attn" in report.replaced and "fast path" in report.caveats["self_attn"]


@pytest.mark.parametrize(
    ("dtype", "linear", "norm"),
    [
        (torch.bfloat16, None, None),
        (torch.float32, None, None),
        (torch.float64, "no kernel for torch.float64", "no kernel for torch.float64"),
    ],
)
def test_a_dtype_without_a_kernel_is_reported(dtype, linear, norm, device):
    caveats = convert(blocks(1).to(device, dtype)).caveats
    for name, ending in {"0.0": norm, "0.1": linear}.items():
        assert caveats[name].endswith(ending) if ending else name not in caveats


def test_the_printed_report(capsys):
    model = nn.ModuleDict({"words": nn.Embedding(8, 8), "body": blocks(12), "head": Doubled(8, 8)})
    model["scale"] = nn.RMSNorm(8, elementwise_affine=False)
    report = hpc_ops.convert(model, skip="body.0.1")
    assert repr(report) == "<ConversionReport: 24 replaced, 3 skipped>"
    assert_expected_inline(
        capsys.readouterr().out,
        """\
hpc_ops.convert: replaced 24 of 27 modules
Replaced:
    1 RMSNorm: scale
Replaced, but not always on hpc_ops's kernels:
   12 LayerNorm: body.*.0
        as it is now, stock PyTorch does its work, because a tensor is on the cpu device
   11 Linear: body.*.1
        as it is now, stock PyTorch does its work, because a tensor is on the cpu device
Not replaced:
    1 Embedding: words
        hpc_ops.nn has no counterpart
    1 Linear: body.0.1
        it is covered by `skip`
    1 Doubled: head
        it is a subclass of Linear, whose own behaviour would be lost
""",
    )
