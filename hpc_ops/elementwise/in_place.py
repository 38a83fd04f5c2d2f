"""Ops that overwrite their first argument."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from hpc_ops.runtime import routing
from hpc_ops.runtime.errors import bad_argument
from hpc_ops.runtime.op import Gradient, Op

_FORGOTTEN = Gradient(lambda *_: None, lambda _, grad: (torch.zeros_like(grad),))


class HpcOpsInPlace(torch.autograd.Function):
    """`torch.library` takes no gradient for an op that mutates, so eager mode records this."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, old: Tensor | None, write: Any, gradient: Gradient, args: Any
    ) -> Tensor:
        write(x, *args)
        ctx.mark_dirty(x)
        ctx.gradient = gradient
        gradient.save(ctx, (old, *args), x)
        return x

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
        return ctx.gradient.backward(ctx, *grads)[0], None, None, None, None


def _needs_grad(x: Tensor) -> bool:
    return x.requires_grad and torch.is_grad_enabled()


class MutatingOp(Op):
    """An op with no outputs. `kernel(x, *args)` writes what `reference(x, *args)` returns."""

    def __init__(
        self,
        schema: str,
        *,
        check: Callable[..., object],
        kernel: Callable[..., None],
        reference: Callable[..., Tensor],
    ) -> None:
        def outputs(*args: Any) -> None:
            check(*args)

        def run(_: None, *args: Any) -> None:
            kernel(*args)

        super().__init__(schema, outputs=outputs, kernel=run, reference=reference)

    def _stand_in(self, outputs: Any, *args: Any) -> None:
        super()._stand_in(args[0].detach(), *args)

    def overwrite(self, caller: str, x: Tensor, *args: Any) -> Tensor:
        """Replaces the values of `x` by ones that do not depend on them."""
        if not _needs_grad(x):
            self.write(caller, x, *args)
        elif is_compiling():
            # This tells autograd that the old values have no gradient.
            self.write(caller, x.zero_().detach(), *args)
        else:
            self.write_recorded(caller, _FORGOTTEN, x, None, args)
        return x

    def write_recorded(
        self, caller: str, gradient: Gradient, x: Tensor, old: Tensor | None, args: Any
    ) -> Tensor:
        """Writes in eager mode, with a gradient. `old` is a clone of `x`, if that needs one."""
        # Autograd would refuse a leaf only after it had been overwritten.
        if (x if x._base is None or not x._base.requires_grad else x._base).is_leaf:
            expected = "be no leaf that requires grad, nor a view of one, since it is overwritten"
            raise bad_argument(caller, "input", expected, "one")
        return HpcOpsInPlace.apply(x, old, partial(self.write, caller), gradient, args)

    def write(self, caller: str, x: Tensor, *args: Any) -> None:
        """Runs the op, and marks as stale whatever autograd has saved of `x`."""
        if is_compiling():
            self.registered(x, *args)
            return
        if x.is_inference() and not torch.is_inference_mode_enabled():
            expected = "be writable, which an inference tensor is only in inference mode"
            raise bad_argument(caller, "input", expected, "one outside it")
        if routing.is_traced():
            self.registered(x, *args)
        else:
            self._run((x, *args))
        torch.autograd.graph.increment_version(x)


def check_distinct(op: str, x: Tensor) -> None:
    """Refuses to write several values to one address."""
    strides = x.stride()
    if 0 in strides and any(n > 1 and s == 0 for n, s in zip(x.shape, strides, strict=True)):
        expected = "have a place in memory for each element (clone it first)"
        raise bad_argument(op, "input", expected, f"strides {list(strides)}")


class InPlace:
    """The in-place form of an op that maps its first argument to a tensor like it."""

    def __init__(self, op: Op, check: Callable[..., object]) -> None:
        assert op.gradient is not None
        self.op, self.gradient = op, op.gradient
        arguments = str(op.registered._schema).partition("(Tensor ")[2].rpartition(" -> ")[0]

        self.mutate = MutatingOp(
            f"{op.name}_(Tensor(a!) {arguments} -> ()",
            check=check,
            kernel=lambda x, *args: op.kernel(x, x, *args),
            reference=op.reference,
        )

    def __call__(self, caller: str, x: Tensor, *args: Any, saves_input: bool = False) -> Tensor:
        """`saves_input` says that the op's gradient needs the values that are overwritten."""
        check_distinct(caller, x)
        if is_compiling():
            # The compiler drops both copies, unless `x` comes from outside the graph.
            return x.copy_(self.op(x.clone() if saves_input else x, *args))
        if not _needs_grad(x):
            self.mutate.write(caller, x, *args)
            return x
        old = x.clone() if saves_input else None
        return self.mutate.write_recorded(caller, self.gradient, x, old, args)
