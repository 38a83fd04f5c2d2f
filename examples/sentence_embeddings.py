"""Embeds sentences with a pretrained encoder that hpc_ops.convert has moved onto its kernels.

python -m examples.sentence_embeddings [--model NAME_OR_FOLDER] [SENTENCE ...]
"""

import argparse
import copy
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModel, AutoTokenizer

import hpc_ops

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
LEAST_COSINE = 0.999
SENTENCES = (
    "The train to the coast leaves at a quarter past nine.",
    "Let the dough rest overnight before you bake it.",
    "The graphics card ran out of memory halfway through training.",
    "Our rail service to the seaside departs at 9:15.",
    "Bread tastes better when it has had a long, slow rise.",
    "A smaller batch would have fitted on the GPU.",
)


def embed(model: Callable[..., Any], tokens: Mapping[str, Tensor]) -> Tensor:
    """The mean of each sentence's token states, as a unit vector."""
    with torch.no_grad():
        states = model(**tokens).last_hidden_state.float()
    return F.normalize((states * tokens["attention_mask"].unsqueeze(-1)).sum(dim=1), dim=-1)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description="Embeds sentences on hpc_ops's kernels.")
    parser.add_argument("--model", default=MODEL, help=f"a name or a folder (default {MODEL})")
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    options = parser.parse_args(arguments)
    sentences = list(options.sentences)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu":
        print("No GPU: running on the reference path (stock PyTorch), compiled with aot_eager.")
    try:
        tokenizer = AutoTokenizer.from_pretrained(options.model)
        stock = AutoModel.from_pretrained(options.model, dtype=torch.float32).to(device).eval()
    except (OSError, ValueError) as error:
        parser.error(f"cannot load --model {options.model}: {error}")
    tokens = tokenizer(sentences, padding=True, truncation=True, return_tensors="pt").to(device)
    expected = embed(stock, tokens)

    model = copy.deepcopy(stock).half()
    report = hpc_ops.convert(model)
    # Under strict, a call that would not run on hpc_ops's own kernels is an error.
    strict = not report.caveats
    backend = "inductor" if device == "cuda" else "aot_eager"
    runs = {"eager": model, "compiled": torch.compile(model, fullgraph=True, backend=backend)}

    cosines = []
    for mode, encoder in runs.items():
        with hpc_ops.settings(strict=strict), hpc_ops.explain() as calls:
            embeddings = embed(encoder, tokens)
        cosines.append(F.cosine_similarity(embeddings, expected).min().item())
        print(f"\n{mode}, fp16, {strict=}: lowest cosine to stock fp32 {cosines[-1]:.6f}")
        for route, count in Counter(f"{c.op} on {c.algorithm}" for c in calls).items():
            print(f"{count:5} {route}")

    show_nearest(sentences, embeddings)
    if all(cosine >= LEAST_COSINE for cosine in cosines):
        return 0
    print(f"Expected cosines of at least {LEAST_COSINE}.", file=sys.stderr)
    return 1


def show_nearest(sentences: Sequence[str], embeddings: Tensor) -> None:
    if len(sentences) < 2:
        return
    scores, nearest = (embeddings @ embeddings.T).fill_diagonal_(-1).max(dim=1)
    print("\nEach sentence, and the one nearest to it:")
    for sentence, score, other in zip(sentences, scores.tolist(), nearest.tolist(), strict=True):
        print(f"  {sentence}\n    {score:.2f}  {sentences[other]}")


if __name__ == "__main__":
    sys.exit(main())
