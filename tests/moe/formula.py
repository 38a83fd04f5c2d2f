"""Routing as models write it in stock torch."""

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
