"""The perplexity of a language model on a text, before and after each quantization scheme.

python examples/quantized_perplexity.py book.txt --tokens 8192
"""

import argparse
import copy
import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from hpc_ops import quant
from hpc_ops.quant.model import SCHEMES


@torch.inference_mode()
def perplexity(model: Any, windows: Tensor) -> float:
    """Each window is read on its own."""
    losses = [model(ids, labels=ids, use_cache=False).loss.item() for ids in windows.split(1)]
    return math.exp(sum(losses) / len(losses))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=8192, help="how many to read, from the start")
    parser.add_argument("--window", type=int, default=512, help="the tokens read at once")
    parser.add_argument("--schemes", nargs="+", choices=list(SCHEMES), default=list(SCHEMES))
    parser.add_argument("--group", type=int, help="a group size, in place of each scheme's own")
    options = parser.parse_args()
    if not 2 <= options.window <= options.tokens:
        parser.error(f"expected --window from 2 to --tokens, got {options.window}")
    try:
        text = options.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {options.text} as UTF-8 text: {error}")

    ids = AutoTokenizer.from_pretrained(options.model)(text, verbose=False).input_ids
    count = min(len(ids), options.tokens) // options.window
    if not count:
        parser.error(f"expected {options.window} tokens or more in {options.text}, got {len(ids)}")
    device, dtype = (
        ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    )
    windows = torch.tensor(ids[: count * options.window], device=device).view(count, -1)
    dense = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype).to(device).eval()

    print(f"{options.model} in {dtype} on {device}, {count} windows of {options.window} tokens")
    print(f"{'none':6} {perplexity(dense, windows):8.2f}", flush=True)
    for scheme in options.schemes:
        model = copy.deepcopy(dense)
        report = quant.quantize_model(model, scheme, granularity=options.group)
        size = f"{report.quantized_bytes / 1e6:.0f} MB of quantized weights"
        print(f"{scheme:6} {perplexity(model, windows):8.2f}  {size}", flush=True)


if __name__ == "__main__":
    main()
