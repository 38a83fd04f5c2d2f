"""Routing as models write it in stock torch."""

import torch
import torch.nn.functional as F

OPTIONS = [
    {"score": score, "renormalize": renormalize}
    for score in ("softmax", "sigmoid")
    for renormalize in (True, False)
]


def route(logits, k, *, score="softmax", renormalize=True):
    wide = logits.float() if logits.itemsize == 2 else logits
    scores = wide.softmax(-1) if score == "softmax" else wide.sigmoid()
    # By logit, since rounding can make scores equal whose logits are not.
    ids = logits.argsort(dim=-1, descending=True, stable=True)[..., :k].contiguous()
    weights = scores.gather(-1, ids)
    if renormalize:
        weights = weights / weights.sum(-1, keepdim=True)
    return weights.to(logits.dtype), ids


def mlp(x, gate_up_weight, down_weight, weights, expert_ids):
    """One expert at a time, with the weighted sum in at least fp32."""
    tokens, k = x.reshape(x.shape[:-1].numel(), x.shape[-1]), expert_ids.shape[-1]
    wide = torch.promote_types(x.dtype, torch.float32)
    out = torch.zeros_like(tokens, dtype=wide)
    for expert, (gate_up, down) in enumerate(zip(gate_up_weight, down_weight, strict=True)):
        (slots,) = (expert_ids.flatten() == expert).nonzero(as_tuple=True)
        gate, up = F.linear(tokens[slots // k], gate_up).chunk(2, -1)
        result = F.linear(F.silu(gate) * up, down)
        out = out.index_add(0, slots // k, result.to(wide) * weights.flatten()[slots, None])
    return out.view(x.shape).to(result.dtype)
