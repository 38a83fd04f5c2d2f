"""The generator's bits, and how they follow torch's seeds."""

import pytest
import torch

import hpc_ops
from hpc_ops.elementwise.philox import philox

WORD = 0xFFFFFFFF
# Random123's known answers for Philox4x32-10: the counter's words, the key's, and the result.
KNOWN_ANSWERS = [
    ([0] * 4, [0] * 2, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
    ([WORD] * 4, [WORD] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    (
        [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
        [0xA4093822, 0x299F31D0],
        [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
    ),
]


def joined(words):
    return torch.tensor(words).to(torch.int32).view(torch.int64)


def bits(device, count=1001, **options):
    return hpc_ops.random.bits_(torch.empty(count, dtype=torch.int32, device=device), **options)


@pytest.mark.parametrize(("counter", "key", "answer"), KNOWN_ANSWERS)
def test_philox_in_torch_gives_the_published_answers(counter, key, answer):
    assert philox(*joined(key), *joined(counter)).tolist() == answer


@pytest.mark.parametrize(("counter", "key", "answer"), KNOWN_ANSWERS)
def test_kernel_gives_philox(device, counter, key, answer):
    """A tensor reaches only the first blocks of a stream, so the test above bridges to the rest."""
    seed, call = joined(key + counter[:2])
    x = torch.empty(40000, dtype=torch.int32, device=device)
    torch.ops.hpc_ops.bits_(x, None, torch.stack([seed, call]).to(device), 0, 0)
    words = x.cpu().long() & WORD
    assert torch.equal(words, philox(seed, call, torch.arange(10000)).flatten())
    if not any(counter):
        assert words[:4].tolist() == answer


@pytest.mark.parametrize("seed", [0, 7, 2**64 - 1])
def test_seed_decides_the_stream(device, seed):
    torch.manual_seed(seed)
    first, second = bits(device), bits(device)
    torch.manual_seed(seed)
    assert torch.equal(bits(device), first)
    assert torch.equal(bits(device), second)
    assert len(torch.cat([first, second]).unique()) > 1995


def test_generator_is_used_in_place_of_the_default(device):
    generator = torch.Generator(device).manual_seed(5)
    given = bits(device, generator=generator)
    default = bits(device)
    torch.manual_seed(0)
    assert torch.equal(bits(device), default)
    torch.manual_seed(5)
    assert torch.equal(bits(device), given)
    assert not torch.equal(bits(device, generator=generator), given)


@pytest.mark.parametrize("seed", [3, 2**64 - 1])
def test_a_traced_call_draws_what_an_eager_one_does(device, seed):
    """Or checkpointing would redo another mask when only one of its passes is traced."""

    def draws():
        torch.manual_seed(seed)
        return torch.stack([bits(device), bits(device), bits(device).random_()])

    with torch.utils.flop_counter.FlopCounterMode(display=False):
        traced = draws()
    assert torch.equal(traced, draws())


@pytest.mark.gpu
def test_graph_replays_differ_and_follow_the_seed(device):
    expected = [bits(device) for _ in range(3)]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x = bits(device)
    torch.manual_seed(0)
    for values in expected:
        graph.replay()
        assert torch.equal(x, values)
