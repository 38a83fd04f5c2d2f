"""Ops whose checks and set-up are done once for each signature of their arguments."""

from collections.abc import Callable, Collection, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hpc_ops.runtime import allocation, config
from hpc_ops.runtime.op import Gradient, Op

# Takes the outputs and the arguments, each as a tuple.
Kernel = Callable[[Any, tuple[Any, ...]], None]
_REMEMBERED_SIGNATURES = 1024


class _Blueprint(NamedTuple):
    device: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "_Blueprint":
        return cls(tensor.get_device(), tuple(tensor.shape), tensor.stride(), tensor.dtype)


class PreparedOp(Op):
    """An op whose `prepare(outputs, *args)` returns its `Kernel`.

    A signature is the device, each tensor's shape, strides and dtype, and every other argument but
    the `varying` ones. `outputs` and `prepare` read nothing else, and the kernel keeps no tensor.
    So addresses, torch's flags and the planner are for the kernel to consult, on each call.
    """

    def __init__(
        self,
        schema: str,
        *,
        outputs: Callable[..., Any],
        prepare: Callable[..., Kernel],
        reference: Callable[..., Any],
        gradient: Gradient | None = None,
        varying: Collection[str] = (),
    ) -> None:
        super().__init__(
            schema,
            outputs=outputs,
            kernel=lambda results, *args: prepare(results, *args)(results, args),
            reference=reference,
            gradient=gradient,
        )
        self._prepare = prepare
        self._tensors = [0, *self._other_tensors]
        arguments = self.registered._schema.arguments
        self._varying = [i for i, argument in enumerate(arguments) if argument.name in varying]
        self._lists = [i for i, argument in enumerate(arguments) if argument.N]
        self._has_one_output = len(self.registered._schema.returns) == 1
        self._known: dict[Hashable, tuple[list[_Blueprint | None], Kernel]] = {}

    def _run_dispatched(self, args: tuple[Any, ...]) -> Any:
        # The dispatcher makes a list of an `int[2]`, and a signature must be hashable.
        for position in self._lists:
            args = (*args[:position], tuple(args[position]), *args[position + 1 :])
        return super()._run_dispatched(args)

    def _run(self, args: tuple[Any, ...]) -> Any:
        if not args[0].is_cuda or config.current.nvtx:
            return super()._run(args)
        facts = [*args, args[0].get_device()]
        for position in self._varying:
            facts[position] = None
        try:
            for position in self._tensors:
                if (tensor := args[position]) is not None:
                    facts[position] = tensor.shape, tensor.stride(), tensor.dtype
            known = self._known.get(signature := tuple(facts))
        except (AttributeError, TypeError):  # An argument has the wrong type: `outputs` says which.
            return super()._run(args)
        if known:
            blueprints, kernel = known
            outputs: Any = tuple([each and allocation.empty(*each) for each in blueprints])
            if self._has_one_output:
                (outputs,) = outputs
        else:
            outputs = self.outputs(*args)
            kernel = self._prepare(outputs, *args)
            if len(self._known) >= _REMEMBERED_SIGNATURES:
                self._known.clear()
            results = (outputs,) if self._has_one_output else outputs
            blueprints = [None if each is None else _Blueprint.of(each) for each in results]
            self._known[signature] = blueprints, kernel
        kernel(outputs, args)
        return outputs
