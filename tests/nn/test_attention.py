import copy
import itertools

import pytest
import torch
from expecttest import assert_expected_inline
from torch.nn.attention import sdpa_kernel

import hpc_ops
from hpc_ops.profiling.accuracy import assert_accurate, upcast
from tests.attention.formula import BACKENDS
from tests.contract.case import Make
from tests.contract.trial import noting
from tests.nn.judging import randomized
from tests.nn.test_module_samples import construct, samples_of

BATCH, HEADS, QUERIES, KEYS, WIDTH = 3, 2, 5, 7, 32
LAYOUTS = ["batch_first", "length_first", "unbatched"]


def twins(device, dtype, stock=None, **options):
    stock = stock or torch.nn.MultiheadAttention(WIDTH, HEADS, **options)
    stock = randomized(stock).to(device, dtype)
    ours = copy.deepcopy(stock)
    hpc_ops.convert(ours, dropout=True, verbose=False)
    assert type(ours) is hpc_ops.nn.MultiheadAttention
    return ours, stock


def results(module, inputs, options):
    """The outputs, and all gradients as one vector."""
    leaves = [*dict.fromkeys(inputs), *module.parameters()]
    outputs = [out for out in module(*inputs, **options) if out is not None]
    upstream = [Make(out.device, torch.bfloat16)(*out.shape).to(out.dtype) for out in outputs]
    grads = torch.autograd.grad(outputs, leaves, upstream)
    return [*outputs, torch.cat([grad.flatten() for grad in grads])]


def ours_stock_and_exact(ours, stock, inputs, options):
    wide = {tensor: upcast(tensor) for tensor in inputs}
    wide_options = {name: upcast(value) for name, value in options.items()}
    exact = results(copy.deepcopy(stock).double(), [wide[t] for t in inputs], wide_options)
    with sdpa_kernel(BACKENDS):
        expected = results(stock, inputs, options)
    return results(ours, inputs, options), expected, exact


def assert_like_stock(ours, stock, *inputs, **options):
    assert_accurate(*ours_stock_and_exact(ours, stock, inputs, options))


def sequence(make, layout, length, width=WIDTH):
    leading = {"batch_first": (BATCH, length), "length_first": (length, BATCH)}
    return make(*leading.get(layout, (length,)), width)


def mask(make, kind, *shape):
    values = make(*shape).detach()
    values[..., 0] = 0  # So that every query sees a key.
    return {None: None, "bool": values > 0.5, "float": values}[kind]


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
class TestLikeTorchs:
    def test_projections(self, device, layout, need_weights):
        make, first = Make(device, torch.bfloat16), layout == "batch_first"
        x, y, z = (sequence(make, layout, length) for length in (QUERIES, KEYS, KEYS))
        narrow = x, sequence(make, layout, KEYS, 8), sequence(make, layout, KEYS, 20)
        variants = [((x, x, x), {}), ((x, y, y), {}), ((x, y, z), {})]
        variants += [(narrow, {"kdim": 8, "vdim": 20})]
        for (inputs, options), bias in itertools.product(variants, (False, True)):
            modules = twins(device, make.dtype, batch_first=first, bias=bias, **options)
            assert_like_stock(*modules, *inputs, need_weights=need_weights)

    @pytest.mark.filterwarnings("ignore:Support for mismatched")
    @pytest.mark.parametrize("extra", [False, True])
    def test_masks(self, device, layout, need_weights, extra):
        make = Make(device, torch.float16)
        options = {"add_bias_kv": extra, "add_zero_attn": extra}
        modules = twins(device, make.dtype, batch_first=layout == "batch_first", **options)
        x, y = sequence(make, layout, QUERIES), sequence(make, layout, KEYS)
        batch, planes = ((), HEADS) if layout == "unbatched" else ((BATCH,), BATCH * HEADS)
        kinds = None, "bool", "float"
        for own, padding, lead in itertools.product(kinds, kinds, [(), (planes,)]):
            with noting(f"{own} mask {lead}, {padding} padding"):
                assert_like_stock(
                    *(*modules, x, y, y),
                    attn_mask=mask(make, own, *lead, QUERIES, KEYS),
                    key_padding_mask=mask(make, padding, *batch, KEYS),
                    need_weights=need_weights,
                    average_attn_weights=not lead,
                )
        causal = torch.ones(QUERIES, KEYS, dtype=torch.bool, device=device).triu(1)
        for padding in (None, mask(make, "bool", *batch, KEYS)):
            options = {"attn_mask": causal, "key_padding_mask": padding, "is_causal": True}
            assert_like_stock(*modules, x, y, y, need_weights=need_weights, **options)


@pytest.mark.slow
@pytest.mark.parametrize("need_weights", [False, True])
def test_torchs_samples(device, need_weights):
    """One sample has too few numbers to compare errors, so they are pooled."""
    pools = [], [], []
    for sample in samples_of(torch.nn.MultiheadAttention, device, torch.float32):
        modules = twins(device, torch.float32, construct(torch.nn.MultiheadAttention, sample))
        options = sample.forward_input.kwargs | {"need_weights": need_weights}
        triple = ours_stock_and_exact(*modules, sample.forward_input.args, options)
        assert [t.shape for t in triple[0]] == [t.shape for t in triple[1]]
        for pool, tensors in zip(pools, triple, strict=True):
            pool += (tensor.flatten() for tensor in tensors)
    assert_accurate(*map(torch.cat, pools))


def test_dropout(device):
    ours, stock = twins(device, torch.bfloat16, dropout=0.5)
    x = Make(device, torch.bfloat16)(64, BATCH, WIDTH)
    weights = ours(x, x, x, average_attn_weights=False)[1]
    assert 0.45 < (weights == 0).float().mean() < 0.55
    assert 0.9 < weights.float().sum(-1).mean() < 1.1
    assert not torch.equal(*(ours(x, x, x, need_weights=False)[0] for _ in range(2)))
    assert_like_stock(ours.eval(), stock.eval(), x, x, x)


@pytest.mark.parametrize("need_weights", [False, True])
def test_autocast_gives_torchs_dtypes(device, need_weights):
    modules = twins(device, torch.float32, add_bias_kv=True)
    make = Make(device, torch.float32)
    x, bias = make(KEYS, BATCH, WIDTH), mask(make, "float", KEYS, KEYS)
    with torch.autocast(device, torch.bfloat16), sdpa_kernel(BACKENDS):
        ours, stock = (m(x, x, x, None, need_weights, bias) for m in modules)
    assert [getattr(out, "dtype", None) for out in ours] == [
        getattr(s, "dtype", None) for s in stock
    ]


@pytest.mark.slow
@pytest.mark.parametrize("need_weights", [False, True])
def test_one_graph_serves_every_length(device, need_weights):
    torch.compiler.reset()
    ours, _ = twins(device, torch.bfloat16, batch_first=True, add_bias_kv=True)
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True, dynamic=True)
    make = Make(device, torch.bfloat16)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for length in (5, 9):
            x, padding = sequence(make, "batch_first", length), mask(make, "bool", BATCH, length)
            options = {"key_padding_mask": padding, "need_weights": need_weights}
            torch.testing.assert_close(*(m(x, x, x, **options) for m in (compiled, ours)))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_an_encoder_may_hand_it_nested_tensors():
    layer = torch.nn.TransformerEncoderLayer(WIDTH, HEADS, 16, dropout=0.0, batch_first=True)
    stock = torch.nn.TransformerEncoder(layer, 1).eval()
    ours = copy.deepcopy(stock)
    hpc_ops.convert(ours, verbose=False)
    ours.layers[0].self_attn.register_forward_hook(lambda *_: None)  # The layer then calls it.
    x, padding = torch.randn(2, 4, WIDTH), torch.arange(4) >= torch.tensor([[4], [2]])
    with torch.no_grad():
        torch.testing.assert_close(*(m(x, src_key_padding_mask=padding) for m in (ours, stock)))


def test_errors_are_of_torchs_kinds():
    ours, stock = twins("cpu", torch.float32)
    x, lines = torch.zeros(KEYS, BATCH, WIDTH), []
    for changes in (
        {"query": x[None]},
        {"query": x[..., :8]},
        {"key": x[0]},
        {"value": x[:2]},
        {"value": x[..., :8]},
        {"key": x[:, :1], "value": x[:, :1]},
        {"key_padding_mask": torch.zeros(BATCH, 2)},
        {"key_padding_mask": torch.zeros(BATCH, KEYS).long()},
        {"attn_mask": torch.zeros(1, KEYS)},
        {"attn_mask": torch.zeros(BATCH, KEYS, KEYS)},
        {"attn_mask": torch.zeros(KEYS)},
        {"is_causal": True},
    ):
        arguments = {"query": x, "key": x, "value": x} | changes
        with pytest.raises((AssertionError, RuntimeError)) as expected:
            stock(**arguments)
        with pytest.raises(expected.type) as error:
            ours(**arguments)
        lines.append(str(error.value).removeprefix("hpc_ops.nn.MultiheadAttention: "))
    assert_expected_inline(
        "\n".join(lines),
        """\
expected `query` to have 2 or 3 dimensions, the last of size 32, got [1, 7, 3, 32]
expected `query` to have 2 or 3 dimensions, the last of size 32, got [7, 3, 8]
expected `key` to have 3 dimensions, got [3, 32]
expected `value` to have the leading sizes of `key`, [7, 3], got [2, 3, 32]
expected `value` to have 32 features, got 8
expected `key` to have the batch size of `query`, 3, got 1
expected `key_padding_mask` to have shape [3, 7], got [3, 2]
expected `key_padding_mask` to be boolean or floating-point, got torch.int64
expected `attn_mask` to have shape [7, 7] or [6, 7, 7], got [1, 7]
expected `attn_mask` to have shape [7, 7] or [6, 7, 7], got [3, 7, 7]
expected `attn_mask` to have shape [7, 7] or [6, 7, 7], got [7]
expected `attn_mask` to be given with the hint `is_causal`, got None""",
    )
