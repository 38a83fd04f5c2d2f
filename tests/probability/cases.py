import torch
import torch.nn.functional as F

import hpc_ops
from tests.contract import HALVES, Call, Case

BF16 = (torch.bfloat16,)
# For cases that differ from a fully checked one only in what the kernel sees.
KERNEL_ONLY = ("layouts", "memory", "opcheck", "autocast", "graph", "stream", "determinism")


def softmax(name, shape, dim, log=False, **options):
    function = "log_softmax" if log else "softmax"
    return Case(
        f"{function}_{name}",
        lambda make: Call(make(*shape) * 3, dim),
        getattr(hpc_ops, function),
        getattr(F, function),
        **options,
    )


def widened(name, shape, dim, function, large=False):
    return Case(
        f"{function}_widened_{name}",
        lambda make: Call(make(*shape) * 3, dim, dtype=torch.float32),
        getattr(hpc_ops, function),
        getattr(F, function),
        exact=lambda x, dim, dtype: getattr(F, function)(x, dim),
        dtypes=HALVES,
        large=large,
        skip=() if name == "ragged" else KERNEL_ONLY,
    )


def loss(name, inputs, **options):
    return Case(f"cross_entropy_{name}", inputs, hpc_ops.cross_entropy, F.cross_entropy, **options)


def weights(make, classes):
    return make(classes).detach().abs() + 0.5


def labels(shape, weighted=False, **kwargs):
    """Class targets, of which about one in seven is ignored."""

    def inputs(make):
        target = make.integers(0, shape[1], shape[0], *shape[2:])
        target.view(-1)[1::7] = kwargs.get("ignore_index", -100)
        weight = weights(make, shape[1]) if weighted else None
        return Call(make(*shape) * 3, target, weight, **kwargs)

    return inputs


def probabilities(shape, weighted=False, learned=False, dtype=None, **kwargs):
    def inputs(make):
        dim = min(len(shape) - 1, 1)
        target = make(*shape, dtype=dtype).detach().softmax(dim).requires_grad_(learned)
        weight = weights(make, shape[dim]).requires_grad_(learned) if weighted else None
        return Call(make(*shape) * 3, target, weight, **kwargs)

    return inputs


def classes_last(make):
    return Call(make(3, 17, 200).transpose(1, 2), make.integers(0, 200, 3, 17), reduction="none")


CASES = [
    softmax("rows", (3, 11, 256), -1, backend="inductor"),
    softmax("ragged", (37, 1001), 1),
    softmax("narrow", (301, 10), -1, skip=KERNEL_ONLY),
    softmax("pairs", (3001, 2), -1, skip=KERNEL_ONLY),
    softmax("short", (301, 197), -1, skip=KERNEL_ONLY),
    softmax("whole_packs", (301, 264), -1, skip=KERNEL_ONLY),
    softmax("many_triples", (600001, 3), -1, large=True, dtypes=BF16),
    softmax("many_short", (40003, 65), -1, large=True),
    softmax("many_wide", (150, 70001), -1, large=True, dtypes=BF16),
    softmax("wide", (3, 50257), -1, skip=KERNEL_ONLY),
    softmax("cluster_of_six", (3, 200001), -1, large=True, dtypes=BF16),
    softmax("million", (2, 1 << 20), -1, large=True, dtypes=BF16),
    softmax("columns", (3, 21, 6, 10), 1),
    softmax("odd_columns", (5, 100, 7), -2, skip=KERNEL_ONLY),
    softmax("long_columns", (5003, 12), 0, skip=KERNEL_ONLY),
    softmax("scalar", (), 0, skip=KERNEL_ONLY),
    softmax("empty", (3, 0), 1, skip=KERNEL_ONLY),
    softmax("ragged", (37, 333), -1, log=True),
    softmax("wide", (3, 32768), -1, log=True, skip=KERNEL_ONLY),
    softmax("columns", (2, 700, 33), 1, log=True, skip=KERNEL_ONLY),
    widened("ragged", (19, 1003), -1, "softmax"),
    widened("whole_packs", (301, 100), -1, "softmax"),
    widened("short", (301, 77), -1, "softmax"),
    widened("many_short", (40003, 77), 1, "log_softmax", large=True),
    widened("wide", (3, 20004), -1, "log_softmax"),
    widened("columns", (3, 300, 8), 1, "softmax"),
    loss("mean", labels((37, 1000)), backend="inductor"),
    loss("narrow", labels((20011, 10), True, reduction="none"), skip=KERNEL_ONLY),
    loss("many", labels((40000, 3), True, ignore_index=1), skip=KERNEL_ONLY, dtypes=BF16),
    loss("many_short", labels((40003, 101), True, label_smoothing=0.1), large=True),
    loss("many_short_probabilities", probabilities((40003, 101), dtype=torch.float32), large=True),
    loss("whole_packs", probabilities((301, 136), True), skip=KERNEL_ONLY),
    loss("wide", labels((9, 50257), reduction="sum"), skip=KERNEL_ONLY),
    loss("smoothed", labels((37, 1001), True, label_smoothing=0.2, reduction="none")),
    loss("smoothed_wide", labels((9, 20000), label_smoothing=0.1), skip=KERNEL_ONLY),
    loss("image", labels((3, 21, 6, 10), True, ignore_index=255)),
    loss("long_columns", labels((2, 3000, 5), True, label_smoothing=0.1), skip=KERNEL_ONLY),
    loss("classes_last", classes_last, backend="aot_eager"),
    loss("unbatched", lambda make: Call(make(100), make.integers(0, 100)), skip=KERNEL_ONLY),
    loss("probabilities", probabilities((37, 1001), True, label_smoothing=0.1)),
    loss("probabilities_wide", probabilities((3, 20000), reduction="none"), skip=KERNEL_ONLY),
    loss("probabilities_fp32", probabilities((9, 1003), dtype=torch.float32), skip=KERNEL_ONLY),
    loss(
        "probabilities_learned",
        probabilities((3, 40, 12), True, learned=True, label_smoothing=0.3, reduction="none"),
        backend="aot_eager",
    ),
]
