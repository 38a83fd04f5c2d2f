"""examples/sentence_embeddings.py, on the pretrained model."""

import os
import re

import pytest
import torch

pytestmark = pytest.mark.slow


@pytest.fixture
def example():
    from examples import sentence_embeddings  # It imports transformers, which takes seconds.

    return sentence_embeddings


def test_the_pretrained_model(example, capsys):
    from transformers import AutoConfig

    model = os.environ.get("MINILM", example.MODEL)
    try:
        AutoConfig.from_pretrained(model)
    except (OSError, ValueError):
        pytest.skip(f"cannot load {model}; without a network, set MINILM to a folder that has it")
    assert example.main(["--model", model]) == 0
    printed = capsys.readouterr().out
    assert len(re.findall(r"cosine to stock fp32 (0\.999|1\.000)", printed)) == 2
    # The second half of the sentences says the first half again, in other words.
    nearest = re.findall(r"^    \d\.\d\d  (.*)", printed, re.MULTILINE)
    assert nearest == [*example.SENTENCES[3:], *example.SENTENCES[:3]]
    if torch.cuda.is_available():
        assert printed.count("strict=True") == 2
        assert printed.count("37 linear on wgmma") == printed.count("13 layer_norm on on_chip") == 2
    else:
        assert "No GPU: running on the reference path" in printed


def test_a_folder_without_a_model(example, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        example.main(["--model", str(tmp_path)])
    assert f"cannot load --model {tmp_path}" in capsys.readouterr().err
