from functools import partial

import torch
import torch.nn.functional as F

import hpc_ops
from tests.contract import Call, Case


def formula(x, weight, target, bias=None, *, softcap=None, **options):
    logits = F.linear(x, weight, bias)
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    loss = F.cross_entropy(logits.reshape(-1, len(weight)), target.flatten(), **options)
    return loss.view(target.shape) if options.get("reduction") == "none" else loss


def head(tokens, classes, hidden, *, bias=False, frozen=(), **options):
    """Every fifth token is ignored, and the second has the last class."""

    def inputs(make):
        target = make.integers(0, classes, *tokens)
        target.view(-1)[1:2] = classes - 1
        target.view(-1)[4::5] = options.get("ignore_index", -100)
        x, weight = make(*tokens, hidden), make(classes, hidden) * 2 * hidden**-0.5
        call = Call(x, weight, target, make(classes) if bias else None, **options)
        return call.replace({position: call.args[position].detach() for position in frozen})

    return inputs


def _case(name, inputs, **options):
    return Case(f"linear_loss_{name}", inputs, hpc_ops.linear_cross_entropy, formula, **options)


narrow = partial(_case, dtypes=(torch.bfloat16, torch.float16))
EVERY_OPTION = {"bias": True, "label_smoothing": 0.1, "softcap": 3.0, "ignore_index": 7}

CASES = [
    _case("mean", head((70,), 264, 40), backend="inductor"),
    _case("odd_vocabulary", head((3, 11), 1099, 24, reduction="sum", **EVERY_OPTION)),
    _case("none", head((2, 19), 1099, 24, reduction="none", bias=True), backend="aot_eager"),
    # With an expanded weight the input's gradient is zero, and stock's rounding noise can be too.
    narrow("few_classes", head((33,), 5, 7, label_smoothing=0.2), skip=["layouts"]),
    narrow("one_token", head((), 72, 24, softcap=2.0)),
    narrow("frozen_weight", head((37,), 72, 24, frozen=(1,), reduction="none")),
    narrow("frozen_input", head((37,), 72, 24, frozen=(0,), bias=True)),
    narrow("chunks", head((4500,), 8209, 72, **EVERY_OPTION), large=True),
    narrow("long_rows", head((24,), 128256, 64, reduction="none"), large=True),
]
