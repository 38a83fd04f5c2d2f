import torch

import hpc_ops
from tests.attention import formula
from tests.contract.case import Call, Case

# The cache decides the dtype under autocast, which test_decode.py checks.
_SKIP = ("autocast",)


def stock_decode(q, k_cache, v_cache, lengths, *, k=None, v=None, page_table=None, **options):
    """One sequence at a time, with the lengths on the host."""
    size, results = k_cache.shape[2], []
    for batch, length in enumerate(lengths.tolist()):
        position = torch.arange(length + (0 if k is None else k.shape[2]), device=q.device)
        page = batch + 0 * position if page_table is None else page_table[batch, position // size]
        row, sides = position % size, []
        for cache, new in ((k_cache, k), (v_cache, v)):
            if new is not None:
                cache[page[length:], :, row[length:]] = new[batch].transpose(0, 1)
            sides.append(cache[page, :, row].transpose(0, 1)[None])
        results.append(formula.flash(q[batch, None], *sides, **options | {"return_lse": True}))
    out, lse = map(torch.cat, zip(*results, strict=True))
    return (out, lse) if options.get("return_lse") else out


def step(make, lengths, heads, depths, *, queries=1, new=0, page=None, sinks=False, **options):
    batch, capacity = len(lengths), max(lengths) + new + 3
    pages, size = batch, capacity
    if page:
        pages, size = batch * -(-capacity // page), page
        order = make(pages, dtype=torch.float32).argsort()
        options["page_table"] = order.view(batch, -1).int()
    if new:
        options["k"], options["v"] = (make(batch, heads[1], new, d).detach() for d in depths)
    if sinks:
        options["sinks"] = make(heads[0]).detach()
    caches = (make(pages, heads[1], size, depth).detach() for depth in depths)
    q = make(batch, heads[0], queries, depths[0]).detach()
    return Call(q, *caches, make.tensor(lengths, torch.int32), **options)


def _case(name, *sizes, large=False, **options):
    return Case(
        f"decode_{name}",
        lambda make: step(make, *sizes, **options),
        hpc_ops.flash_decode,
        stock_decode,
        mutates=(1, 2) if options.get("new") else (),
        same_strides=False,
        large=large,
        backend="inductor" if name == "paged" else None,
        # An expanded table would have several sequences append to one page.
        skip=[*_SKIP, "layouts"] if options.get("page") and options.get("new") else _SKIP,
    )


def _few_queries(make):
    q, k, v = make(2, 6, 3, 40), make(2, 2, 300, 40), make(2, 2, 300, 40)
    return Call(q, k, v, causal=True, softcap=5.0)


CASES = [
    _case("contiguous", [200, 1, 77], (8, 2), (128, 128), return_lse=True),
    _case("paged", [63, 0, 150], (7, 1), (64, 64), queries=2, new=2, page=16, causal=True),
    _case(
        "window",
        *([300, 20], (4, 2), (80, 48)),
        queries=19,
        new=19,
        page=24,
        causal=True,
        window=(70, None),
        softcap=3.0,
    ),
    _case("paged_reading", [63, 0, 150], (4, 2), (64, 64), page=16),
    _case("sinks", [0, 130], (3, 3), (256, 256), sinks=True, scale=0.1, return_lse=True),
    _case("odd_depths", [40, 9], (4, 2), (13, 7), new=1),
    _case("skewed", [2500, *range(0, 400, 10)], (16, 4), (128, 128), new=1, page=32, large=True),
    _case("one_key_head", [20000], (40, 1), (64, 64), large=True),
    Case("decode_route", _few_queries, hpc_ops.flash_attention, formula.flash, same_strides=False),
]
