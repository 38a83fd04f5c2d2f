import torch
from expecttest import assert_expected_inline

from benchmarks.conv import CASES, UNTUNED, conv2d
from benchmarks.runner.steps import make_args, peer_steps, plain_step
from benchmarks.sweeps import conv
from benchmarks.sweeps.conv_layers import LAYERS, NETWORKS, Layer


def test_the_networks_have_their_published_counts_of_convolutions():
    assert [network.total() for network in NETWORKS.values()] == [53, 22, 52, 81]


def test_a_network_is_the_sum_of_its_layers():
    times = dict.fromkeys(LAYERS, conv.Times(1, 2)) | {Layer(3, 64, 224, 7, 2): conv.Times(8, 4)}
    assert_expected_inline(
        conv.summary({(1, False): times}).splitlines()[2],
        """| ResNet-50 | 1 | fwd | 60 | 1.80x | 1 of 23 | 0.50x at C3 K64 224x224 7x7 s2 g1 |""",
    )


def test_incoming_gradients_are_made_on_the_inputs_device():
    for case in (*CASES, *UNTUNED):
        if case.backward:
            assert make_args(case, torch.device("meta"))[-1][0].is_meta


def test_a_layer_is_timed():
    assert min(conv.run(Layer(4, 4, 6, 3), 2, True, "fp32", "nhwc", "cpu")) > 0


def test_a_depthwise_case_is_checked_and_has_a_rival_in_the_other_format():
    case = conv2d(2, Layer(8, 8, 6, 3, groups=8, biased=True), True, dtype="tf32")
    args = make_args(case, torch.device("cpu"))
    results = plain_step(case, case.ours)(*args)
    case.check([result.detach() for result in results], args)
    rival = peer_steps(case, ["eager(nchw)"])["eager(nchw)"](*args)
    assert [each.shape for each in rival] == [each.shape for each in results]
