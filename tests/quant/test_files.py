import json
from pathlib import Path

import pytest
import torch
from expecttest import assert_expected_inline
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

from hpc_ops import quant
from hpc_ops.quant.files import container

VERSION_1 = Path(__file__).with_name("version_1.safetensors")


class Tiny(nn.Module):
    def __init__(self, width=40):
        super().__init__()
        self.embed = nn.Embedding(11, 24)
        self.up, self.down = nn.Linear(24, width), nn.Linear(width, 24, bias=False)
        self.head = nn.Linear(24, 11, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("phase", torch.arange(24.0) / 32, persistent=False)

    def forward(self, ids):
        return self.head(self.down(self.up(self.embed(ids) + self.phase).relu()))


@pytest.fixture
def path(tmp_path):
    model = Tiny()
    quant.quantize_model(model, "w4a16", granularity=16)
    quant.save(model, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("scheme", ["w8a8", "fp8", "w8a16", "w4a16"])
@pytest.mark.parametrize("start", ["dense", "meta", "another scheme"])
def test_a_loaded_model_is_the_saved_one(scheme, start, device, tmp_path):
    saved, ids = Tiny(41).to(device), torch.arange(11, device=device)
    quant.quantize_model(saved, scheme, granularity=(8, 16) if scheme == "fp8" else None)
    quant.save(saved, path := tmp_path / "model.safetensors")
    with torch.device("meta" if start == "meta" else device):
        model = Tiny(41)
    if start == "another scheme":
        quant.quantize_model(model, "w8a16", symmetric=False)
    quant.load(model, str(path), device=device)
    path.write_bytes(bytes(path.stat().st_size))
    torch.testing.assert_close(model.state_dict(), saved.state_dict(), rtol=0, atol=0)
    assert model.head.weight is model.embed.weight and str(model) == str(saved)
    assert torch.equal(model(ids), saved(ids))


def test_a_file_of_version_1_loads_and_is_laid_out_as_documented(tmp_path):
    model = nn.Sequential(nn.Linear(3, 2), nn.Linear(2, 1, bias=False))
    quant.load(model, VERSION_1)
    assert model[0].weight.dequantize().tolist() == [[-1, 0, 6.5], [-14, 2, 16]]
    assert model[1].weight.dequantize().tolist() == [[112, -0.75]]
    assert model[1].input_format == "fp8" and model[0].bias.tolist() == [1, 2]
    quant.save(model, tmp_path / "again")
    assert load_file(tmp_path / "again")["0.weight"].tolist() == [[0x20, 0x0F], [0x80, 0x0F]]


def test_a_failed_save_leaves_the_old_file(path, monkeypatch):
    def fail(tensors, draft, metadata):
        draft.write_bytes(b"half")
        raise OSError("no space left")

    before = path.read_bytes()
    monkeypatch.setattr(container, "save_file", fail)
    with pytest.raises(OSError, match="no space"):
        quant.save(Tiny(), path)
    assert path.read_bytes() == before and [*path.parent.iterdir()] == [path]


def test_a_file_that_does_not_fit_is_refused_and_changes_nothing(path):
    whole = path.read_bytes()

    def edited(change):
        path.write_bytes(whole)
        with safe_open(path, "pt") as file:
            index = json.loads(file.metadata()["hpc_ops.quant"])
        tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
        change(tensors, index)
        save_file(tensors, path, {"hpc_ops.quant": json.dumps(index)})
        return path.read_bytes()

    plain = path.with_name("plain")
    save_file({"up.weight": torch.ones(1)}, plain)
    trials = [
        (whole[:-5], Tiny()),
        (whole[:50], Tiny()),
        (b"", Tiny()),
        (b"version https://git-lfs", Tiny()),
        (plain.read_bytes(), Tiny()),
        (whole, Tiny(48)),
        (whole, Tiny().half()),
        (whole, nn.Linear(2, 2)),
        (edited(lambda tensors, _: tensors.pop("up.weight_scale")), Tiny()),
        (edited(lambda tensors, _: tensors.pop("up.bias")), Tiny()),
        (edited(lambda tensors, _: tensors.update(extra=torch.ones(1))), Tiny()),
        (edited(lambda tensors, _: tensors.update({"down.weight_scale": torch.ones(1)})), Tiny()),
        (edited(lambda _, index: index.update(version=2)), Tiny()),
        (edited(lambda _, index: index["layers"]["up"].update(format="int5")), Tiny()),
    ]
    messages = []
    for content, model in trials:
        path.write_bytes(content)
        before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        with pytest.raises(quant.CheckpointError) as caught:
            quant.load(model, path)
        torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)
        messages.append(str(caught.value).removeprefix(f"hpc_ops.quant: cannot load {path}: "))
    assert_expected_inline(
        "\n".join(messages),
        """\
it is truncated in tensor `up.weight`, and lacks 5 bytes
it is truncated inside its header, at 50 bytes
it is not a safetensors file; it starts b''
it is not a safetensors file; it starts b'version h'
quant.save did not write it. For GPTQ or AWQ, use quant.load_checkpoint
its tensor `up.weight` has shape [40, 24], and the model's [48, 24]
its tensor `embed.weight` has dtype torch.float32, and the model's torch.float16
the model has no linear layer for its tensor `up.weight`
it lacks tensor `up.weight_scale`
it lacks the model's tensor `up.bias`
the model has no place for its tensor `extra`
its tensor `down.weight_scale` should be torch.float32 [24, 3], and is torch.float32 [1]
it has version 2, and this release 1
its description of `up.weight` is damaged (KeyError: 'int5')""",
    )


def words(nibbles, places=range(8)):
    """Packs the last dimension; nibble i of a word takes element `places[i]` of its eight."""
    eights = nibbles.long().unflatten(-1, (-1, 8))
    return sum(eights[..., place] << 4 * i for i, place in enumerate(places)).int()


def foreign_layer(method, inputs, outputs, group, shuffled=False):
    """A layer's packed tensors, and the weight that they stand for."""
    groups = torch.arange(inputs) // group
    g_idx = groups[torch.randperm(inputs)] if shuffled else groups
    codes = torch.randint(16, (inputs, outputs))
    zeros = torch.randint(16, (int(groups[-1]) + 1, outputs))
    zeros[0, :2] = torch.tensor([0, 15])
    scales = (torch.rand(zeros.shape) / 10).half()
    weight = ((codes - zeros[g_idx]) * scales[g_idx].float()).T
    if method == "awq":
        qweight, qzeros = (words(t, (0, 2, 4, 6, 1, 3, 5, 7)) for t in (codes, zeros))
        return {"qweight": qweight, "qzeros": qzeros, "scales": scales}, weight
    qzeros = {
        "gptq": words((zeros - 1) % 16),
        "gptq_v2": words(zeros),
        "gptqmodel": words(zeros) - 0x11111111,
    }[method]
    qweight = words(codes.T).T.contiguous()
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales, "g_idx": g_idx.int()}, weight


@pytest.mark.parametrize("group", [32, 64, 96])
@pytest.mark.parametrize(
    ("method", "shuffled"), [("gptq", False), ("gptq", True), ("gptq_v2", True), ("awq", False)]
)
def test_imported_layers(method, shuffled, group, device, tmp_path):
    tensors, weight = foreign_layer(method, 96, 16, group, shuffled)
    if method == "awq":
        layer = quant.from_awq(**tensors, group_size=group)
    else:
        layer = quant.from_gptq(**tensors, checkpoint_format=method)
    quant.save(layer, tmp_path / "layer")
    quant.load(loaded := nn.Linear(96, 16, False, device), tmp_path / "layer")
    for each in (layer.to(device), loaded):
        assert torch.equal(each(torch.eye(96, device=device).half()).cpu(), weight.T.half())


def write_checkpoint(folder, method, settings):
    dense = Tiny()
    tensors = {"embed.weight": dense.embed.weight, "up.bias": dense.up.bias}
    for name, layer in (("up", dense.up), ("down", dense.down)):
        parts, layer.weight.data = foreign_layer(
            method, *layer.weight.shape[::-1], 8, method != "awq"
        )
        save_file(
            {f"{name}.{k}": part for k, part in parts.items()}, folder / f"{name}.safetensors"
        )
    save_file(tensors | {"down.bias": torch.zeros(24)}, folder / "rest.safetensors")
    settings = {"quantization_config": {"bits": 4, "group_size": 8} | settings}
    (folder / "config.json").write_text(json.dumps(settings), encoding="utf-8-sig")
    return dense


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("gptq", {"quant_method": "gptq"}),
        ("gptq_v2", {"quant_method": "gptq", "checkpoint_format": "gptq_v2"}),
        ("gptqmodel", {"quant_method": "gptq", "meta": {"quantizer": ["gptqmodel:2.2.0"]}}),
        ("awq", {"quant_method": "awq", "version": "GEMM"}),
    ],
)
def test_whole_checkpoints(method, settings, tmp_path):
    dense, ids = write_checkpoint(tmp_path, method, settings), torch.arange(11)
    quant.load_checkpoint(model := Tiny(), tmp_path)
    assert isinstance(model.up, quant.Linear)
    # Act-order sums in another order, which fp32 would show.
    torch.testing.assert_close(model.double()(ids), dense.double()(ids))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "gptq", "bits": 8}, "`bits` 4, got 'gptq' and 8"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "got marlin"),
        ({"quant_method": "awq"}, "in the tensors of `down`: .*`qweight`"),
    ],
)
def test_other_checkpoints_are_refused(settings, message, tmp_path):
    write_checkpoint(tmp_path, "gptq", settings)
    with pytest.raises(quant.CheckpointError, match=message):
        quant.load_checkpoint(Tiny(), tmp_path)
