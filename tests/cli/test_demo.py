import re
from functools import partial

import pytest
import torch

from hpc_ops.cli import demo, main
from hpc_ops.cli.demo.transformer import Size, Transformer
from hpc_ops.profiling import compare
from tests.nn.judging import assert_like_stock, randomized

TINY = ["--layers", "1", "--heads", "1", "--batch", "4", "--length", "16"]


@pytest.fixture
def without_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def test_the_fused_model_is_the_stock_one(device):
    size = Size(layers=2, heads=2, vocabulary=64, batch=4, length=32)
    stock, ours = (Transformer(size, fused=f).to(device, demo.DTYPE) for f in (False, True))
    ours.load_state_dict(randomized(stock).state_dict())
    x = torch.randn(4, 32, size.width, device=device, dtype=demo.DTYPE, requires_grad=True)
    assert_like_stock(ours.blocks, stock.blocks, x)


@pytest.mark.slow
def test_without_a_gpu_it_trains_on_the_reference_path_and_says_so(without_gpu, capsys):
    assert main(["demo", *TINY]) == 0
    printed = capsys.readouterr().out
    assert "on the reference path" in printed
    assert "say nothing about its speed" in printed
    losses = re.findall(r"loss (\S+) -> (\S+)", printed)
    assert len(losses) == 5
    assert all(float(last) < float(first) for first, last in losses)


@pytest.mark.gpu
@pytest.mark.slow
def test_on_a_gpu_it_trains_on_the_kernels(device, monkeypatch, capsys):
    monkeypatch.setattr(demo, "compare", partial(compare, samples=1))
    assert main(["demo", *TINY, "--steps", "2"]) == 0
    printed = capsys.readouterr().out
    products = re.findall(r"(\d+) linear on (\w+)", printed)
    assert sum(int(count) for count, name in products if name not in ("cublas", "reference")) == 15
    assert len(re.findall(r"hpc_ops .*\dx$", printed, re.MULTILINE)) == 2


@pytest.mark.slow
def test_a_wrong_result_fails_the_demo(without_gpu, monkeypatch, capsys):
    monkeypatch.setattr(torch, "compile", lambda model, **_: model)
    monkeypatch.setattr("hpc_ops.nn.LayerNorm.forward", _no_norm)
    assert main(["demo", *TINY, "--steps", "1"]) == 1
    assert "over twice stock's" in capsys.readouterr().err


def _no_norm(self, x, residual=None):
    return x * self.weight + self.bias if residual is None else (_no_norm(self, x), x + residual)


@pytest.mark.parametrize("value", ["0", "-1", "2.5", "many"])
def test_a_bad_size_is_refused(value, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["demo", "--batch", value])
    assert f"--batch: expected a positive whole number, got '{value}'" in capsys.readouterr().err
