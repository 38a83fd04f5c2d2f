import pytest

from benchmarks.sweeps import attention
from benchmarks.sweeps.attention import Call

SMALL = Call("fp32", 2, 4, 2, 3, 5, 16, "", False, False)


def test_the_calls_are_seeded_and_span_the_range():
    calls = list(attention.calls(0, 400))
    assert calls == list(attention.calls(0, 400)) != list(attention.calls(1, 400))
    assert all(call.queries == call.keys for call in calls[::2])
    for side in ("queries", "keys"):
        lengths = [getattr(call, side) for call in calls]
        assert min(lengths) == 1 and 4096 < max(lengths) <= 8192


@pytest.mark.parametrize("mask", ["causal", "padding", "boolean", "bias"])
def test_each_kind_of_call_is_checked_and_timed(mask):
    assert attention.run(SMALL._replace(mask=mask, dropout=True, backward=True), "cpu") > 0


def test_the_summary_keeps_precisions_and_passes_apart():
    ratios = {SMALL: 0.5, SMALL._replace(keys=6): 8, SMALL._replace(dtype="fp16", backward=True): 1}
    assert attention.summary(ratios).splitlines()[2:] == [
        "| 16-bit fwd+bwd | 1 | 1.00x | 0 | 1.00x at fwd+bwd fp16 B2 H4/2 S3x5 D16 |",
        "| fp32 fwd | 2 | 2.00x | 1 | 0.50x at fwd fp32 B2 H4/2 S3x5 D16 |",
    ]
