"""How a family declares a case.

CASES = [
    Case("relu", lambda make: Call(make(5, 33)), hpc_ops.relu, F.relu),
    Case(
        "layer_norm_frozen_weight",
        lambda make: Call(make(7, 100) + 3, (100,), make(100).detach(), eps=1e-3),
        hpc_ops.layer_norm,
        F.layer_norm,
    ),
]
"""

from collections.abc import Callable, Collection
from dataclasses import KW_ONLY, dataclass
from typing import Literal

import torch
from torch import Tensor

HALVES = (torch.bfloat16, torch.float16)
FLOATS = (*HALVES, torch.float32)
CHECKS = (
    "values",
    "layouts",
    "memory",
    "opcheck",
    "compile",
    "autocast",
    "graph",
    "stream",
    "determinism",
    "plans",
    "portable",
)


class Make:
    """Seeded tensors on the device under test, by default in the dtype under test.

    Floating-point ones require grad, as does whatever is computed from them, and their gradients
    are checked: `.detach()` those that have none. Strides and offsets of views are kept.
    """

    def __init__(self, device, dtype, seed=0):
        self.device, self.dtype = device, dtype
        self.generator = torch.Generator(device).manual_seed(seed)

    def __call__(self, *shape, dtype=None):
        """Standard normal values."""
        values = torch.randn(shape, device=self.device, generator=self.generator)
        return values.to(dtype or self.dtype).requires_grad_()

    def integers(self, low, high, *shape, dtype=torch.int64):
        """Whole numbers from `low` up to but excluding `high`."""
        values = torch.randint(low, high, shape, device=self.device, generator=self.generator)
        return values.to(dtype).requires_grad_(dtype.is_floating_point)

    def tensor(self, values, dtype=None):
        dtype = dtype or self.dtype
        values = torch.as_tensor(values, device=self.device).to(dtype, copy=True)
        return values.requires_grad_(dtype.is_floating_point)


class Call:
    """The arguments of one call. An argument's key is its position or its keyword.

    The key of an item in a list is the pair of the list's key and its index.
    """

    def __init__(self, /, *args, **kwargs):
        self.args, self.kwargs = args, kwargs

    def tensors(self):
        pairs = [*enumerate(self.args), *self.kwargs.items()]
        lists = [(key, value) for key, value in pairs if isinstance(value, list)]
        pairs += [((key, index), item) for key, items in lists for index, item in enumerate(items)]
        return {key: value for key, value in pairs if isinstance(value, Tensor)}

    def replace(self, changes):
        def changed(key, value):
            if isinstance(value, list):
                return [changes.get((key, index), item) for index, item in enumerate(value)]
            return changes.get(key, value)

        args = (changed(position, value) for position, value in enumerate(self.args))
        return Call(*args, **{key: changed(key, value) for key, value in self.kwargs.items()})

    def map(self, change):
        return self.replace({key: change(value) for key, value in self.tensors().items()})


@dataclass(frozen=True)
class Case:
    name: str
    inputs: Callable[[Make], Call]
    # An hpc_ops function, or a wrapper of one. It returns a tensor, or a sequence of tensors and None.
    # If it takes `algorithm=`, every plan that hpc_ops.candidates lists is checked.
    ours: Callable
    # The same in stock torch, with the same arguments. Run in fp64 it is the oracle, and in the
    # dtype under test it sets the tolerance. Integer outputs must be equal.
    stock: Callable | None = None
    _: KW_ONLY
    # Where torch has no single answer: `holds(result, *args, **kwargs)` asserts a property, in
    # place of `stock` or beside it. It may take gradients, with `retain_graph=True`.
    holds: Callable | None = None
    # The oracle, where `stock` on fp64 tensors is not one (it casts, say).
    exact: Callable | None = None
    # `values` and `plans` run in each; the other checks in the first.
    dtypes: tuple[torch.dtype, ...] = FLOATS
    # Keys of the arguments written in place. They must end as stock leaves them; the rest, intact.
    mutates: Collection[int | str] = ()
    # Whether outputs must have stock's strides (so its memory format) on the inputs as declared.
    same_strides: bool = True
    # `may_leave_kernels(dtype, portable)`: when a vendor library or stock torch may do the work.
    may_leave_kernels: Callable[[torch.dtype, bool], bool] = lambda dtype, portable: False
    # Compiling is slow: by default only the first case of each `ours` is, with aot_eager.
    # Inductor takes seconds a case, and is used on a GPU only.
    backend: Literal["aot_eager", "inductor"] | None = None
    # Too big for a CPU: gets only `values`, `plans` and `portable`, and only on a GPU.
    large: bool = False
    # Names from CHECKS that have no meaning for this case. Say why beside it.
    skip: Collection[str] = ()

    def __post_init__(self):
        assert self.stock or self.holds, f"{self.name}: give `stock`, `holds` or both"
        assert set(self.skip) <= set(CHECKS), f"{self.name}: `skip` takes names from {CHECKS}"
