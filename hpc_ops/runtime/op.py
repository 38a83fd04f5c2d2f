"""The one way to define an op: a `torch.library` op, and a direct eager path to the same code."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled
from torch._C import DispatchKey, DispatchKeySet, _any_requires_grad

from hpc_ops._version import __version__
from hpc_ops.runtime import config, routing
from hpc_ops.runtime.errors import bad_argument

_library = torch.library.Library("hpc_ops", "DEF")

# The compile cache does not hash Python backward formulas, and would serve an old release's.
torch.compiler.config.cache_key_tag += f" hpc_ops-{__version__}"


class Gradient(NamedTuple):
    """`save(ctx, inputs, output)` and `backward(ctx, *grads)`, as for `register_autograd`.

    The gradient of an unused output is None. `backward` calls ops through `Op.in_backward`.
    """

    save: Callable[..., None]
    backward: Callable[..., Any]


class Op:
    """An op, from its schema and three functions of the schema's arguments, all positional.

    `outputs(*args)` checks the arguments and returns the empty outputs. It is also the fake
    function, so it reads no data or pointer, and its strides depend on the inputs alone.
    `kernel(outputs, *args)` plans and launches. The first argument is a tensor.
    `reference(*args)` computes the same outputs in differentiable stock torch.
    """

    _is_flat = True

    def __init__(
        self,
        schema: str,
        *,
        outputs: Callable[..., Any],
        kernel: Callable[..., None],
        reference: Callable[..., Any],
        gradient: Gradient | None = None,
    ) -> None:
        self.name = schema.partition("(")[0]
        self.outputs = outputs
        self.kernel = kernel
        self.reference = reference
        self.gradient = gradient

        tags = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)
        _library.define(schema, tags=tags)
        self.registered = getattr(torch.ops.hpc_ops, self.name).default
        self._other_tensors = [
            position
            for position, argument in enumerate(self.registered._schema.arguments)
            if position and str(argument.type) in ("Tensor", "Optional[Tensor]")
        ]
        _library.impl(
            self.name, lambda *args: self._run_dispatched(args), "CompositeExplicitAutograd"
        )
        torch.library.register_fake(self.registered, outputs, lib=_library)
        if gradient is not None:
            self._register_gradient(gradient)
            for backend in ("CPU", "CUDA"):
                self._register_shortcut(backend)

    def __call__(self, *args: Any) -> Any:
        """Runs the op on tensors in which `routing.obstacle` has found nothing."""
        if routing.is_traced():
            return self.registered(*args)
        if self.gradient and is_grad_enabled() and _any_requires_grad(*args):
            return self._apply(*args)
        return self._run(args)

    def in_backward(self, *args: Any) -> Any:
        """Runs the op on whatever autograd delivers, and keeps double backward right."""
        values = args if self._is_flat else routing.flattened(args)
        reason = routing.obstacle(values)
        if reason is None:
            if not (is_grad_enabled() and _any_requires_grad(*args)):
                return self.registered(*args) if routing.is_traced() else self._run(args)
            if self.gradient:
                return self(*args)
            reason = "it is being differentiated again"
        routing.announce_reference(self.name, reason, values)
        return self.reference(*args)

    def _run(self, args: tuple[Any, ...]) -> Any:
        outputs = self.outputs(*args)
        if not (args[0] if self._is_flat else args[0][0]).is_cuda:
            self._stand_in(outputs, *args)
        elif config.current.nvtx:
            with torch.cuda.nvtx.range(f"hpc_ops::{self.name}"):
                self.kernel(outputs, *args)
        else:
            self.kernel(outputs, *args)
        return outputs

    def _run_dispatched(self, args: tuple[Any, ...]) -> Any:
        # Anyone can call a registered op, and a pointer into another device would crash the kernel.
        device = args[0].device
        for position in self._other_tensors:
            value = args[position]
            if value is not None and value.device != device:
                argument = self.registered._schema.arguments[position].name
                raise bad_argument(self.name, argument, f"be on {device}", value.device)
        return self._run(args)

    def _stand_in(self, outputs: Any, *args: Any) -> None:
        """Serves other devices, where an exported program may be moved."""
        with torch.autocast(routing.flattened(args)[0].device.type, enabled=False):
            results = self.reference(*args)
        if isinstance(outputs, Tensor):
            outputs, results = (outputs,), (results,)
        for output, result in zip(outputs, results, strict=True):
            if output is not None:
                output.copy_(result)

    def _register_gradient(self, gradient: Gradient) -> None:
        def save(ctx: Any, inputs: Any, output: Any) -> None:
            ctx.set_materialize_grads(False)
            gradient.save(ctx, inputs, output)

        def forward(ctx: Any, *args: Any) -> Any:
            output = self._run(args)
            ctx.set_materialize_grads(False)
            gradient.save(ctx, args, output)
            return output

        def backward(ctx: Any, *grads: Tensor | None) -> Any:
            if grads[0] is None and all(grad is None for grad in grads):
                return (None,) * len(ctx.needs_input_grad)
            return gradient.backward(ctx, *grads)

        torch.library.register_autograd(self.registered, backward, setup_context=save, lib=_library)
        self._apply = self._direct_function(forward, backward)

    def _direct_function(
        self, forward: Callable[..., Any], backward: Callable[..., Any]
    ) -> Callable[..., Any]:
        function = type(
            "HpcOps" + self.name.title().replace("_", ""),
            (torch.autograd.Function,),
            {"forward": staticmethod(forward), "backward": staticmethod(backward)},
        )
        # Function.apply's Python layer only serves torch.func, which never gets this far.
        return super(torch.autograd.Function, function).apply  # type: ignore[misc]

    def _register_shortcut(self, backend: str) -> None:
        """Spares compiled code a second trip through the dispatcher, a third of its host time."""
        key = f"Autograd{backend}"
        general = torch.library.get_kernel(self.registered, key)
        plain = DispatchKeySet(getattr(DispatchKey, backend)).add(getattr(DispatchKey, key))
        plain_bits = plain.raw_repr()

        def shortcut(keys: DispatchKeySet, *args: Any) -> Any:
            if keys.raw_repr() != plain_bits or (is_grad_enabled() and _any_requires_grad(*args)):
                return general.call_boxed(keys, *args)
            return self._run_dispatched(args)

        _library.impl(self.name, shortcut, key, with_keyset=True)


class ListOp(Op):
    """An op from lists of tensors, which come first and are not empty, to one such list.

    `backward(ctx, grads)` takes a list, and returns one for each list among the arguments. It must
    not read `ctx.needs_input_grad`, whose shape depends on the route.
    """

    _is_flat = False

    def _run_dispatched(self, args: tuple[Any, ...]) -> Any:
        device = None
        for argument, value in zip(self.registered._schema.arguments, args, strict=True):
            if isinstance(value, list):
                if not value:
                    raise bad_argument(self.name, argument.name, "hold a tensor", "an empty list")
                device = device or value[0].device
                for tensor in value:
                    if tensor.device != device:
                        raise bad_argument(
                            self.name, argument.name, f"be on {device}", tensor.device
                        )
        return self._run(args)

    def _direct_function(
        self, forward: Callable[..., Any], backward: Callable[..., Any]
    ) -> Callable[..., Any]:
        """Autograd sees no tensor inside a list, so each is passed again, after the arguments."""
        apply = super()._direct_function(
            lambda ctx, args, *_: tuple(forward(ctx, *args)),
            lambda ctx, *grads: (None, *routing.flattened(backward(ctx, list(grads)))),
        )
        return lambda *args: list(apply(args, *routing.flattened(args)))
