import torch
import torch.nn.functional as F

import hpc_ops
from hpc_ops.runtime.activations import ACTIVATIONS
from tests.contract.case import HALVES, Call, Case


def fused(norm):
    def stock(*args, residual=None, activation=None, **kwargs):
        normed = norm(*args, **kwargs)
        return ACTIVATIONS[activation].stock(normed if residual is None else normed + residual)

    return stock


stock_batch_norm, stock_group_norm = fused(F.batch_norm), fused(F.group_norm)


def image(make, shape, last=False):
    """Values whose mean and spread are not those of the result, with channels first or last."""
    batch, channels, *pixels = shape
    if last:
        return (2 * make(batch, *pixels, channels) + 1).movedim(-1, 1)
    return 2 * make(*shape) + 1


def batch_norm_call(shape, last=False, training=True, residual=False, vectors=None, **options):
    def inputs(make):
        mean, var, weight, bias = (make(shape[1], dtype=vectors) for _ in range(4))
        running = mean.detach(), var.detach().abs() + 0.5
        added = {"residual": image(make, shape, last)} if residual else {}
        return Call(image(make, shape, last), *running, weight, bias, training, **added, **options)

    return inputs


def group_norm_call(shape, groups, last=False, residual=False, **options):
    def inputs(make):
        added = {"residual": image(make, shape, last)} if residual else {}
        parameters = make(shape[1]), make(shape[1])
        return Call(image(make, shape, last), groups, *parameters, **added, **options)

    return inputs


def batch_norm(name, inputs, mutates=(1, 2), **options):
    ours = hpc_ops.batch_norm
    return Case(f"batch_norm_{name}", inputs, ours, stock_batch_norm, mutates=mutates, **options)


def group_norm(name, inputs, **options):
    return Case(f"group_norm_{name}", inputs, hpc_ops.group_norm, stock_group_norm, **options)


CASES = [
    batch_norm(
        "last_residual_relu",
        batch_norm_call((6, 40, 9, 11), last=True, residual=True, activation="relu"),
        backend="inductor",
    ),
    batch_norm("first_odd", batch_norm_call((9, 5, 7, 7), momentum=0.3, eps=1e-3)),
    batch_norm("matrix_odd", batch_norm_call((70, 37), activation="gelu")),
    batch_norm("fp32_vectors", batch_norm_call((4, 6, 1032), vectors=torch.float32), dtypes=HALVES),
    batch_norm(
        "eval_residual_silu",
        batch_norm_call((5, 24, 6, 7), last=True, training=False, residual=True, activation="silu"),
        mutates=(),
    ),
    batch_norm(
        "bare", lambda make: Call(image(make, (3, 4, 5, 2, 3)), None, None, training=True), ()
    ),
    group_norm("first_odd", group_norm_call((3, 12, 9, 13), 4, residual=True)),
    group_norm("last", group_norm_call((3, 24, 5, 7), 3, last=True), backend="inductor"),
    # Stock torch keeps this format on the CPU, but not on a GPU.
    group_norm(
        "last_silu",
        group_norm_call((3, 60, 10, 12), 6, last=True, activation="silu"),
        same_strides=False,
    ),
]
