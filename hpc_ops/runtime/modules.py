"""For the tools that change a model's modules in place."""

from collections.abc import Iterable

from torch.nn import Module

from hpc_ops.runtime.errors import bad_argument

Selector = str | type[Module]


def check_module(op: str, model: object) -> None:
    if not isinstance(model, Module):
        raise bad_argument(op, "model", "be an nn.Module", type(model).__name__, TypeError)


def change_class(module: Module, kind: type[Module]) -> None:
    module.__class__ = kind
    # Compiled code skips its guards while no dict has changed, and would keep its old graph.
    vars(module)["training"] = vars(module).pop("training")


def selected(op: str, model: Module, skip: Selector | Iterable[Selector]) -> set[Module]:
    named = dict(model.named_modules(remove_duplicate=False))
    roots: list[Module] = []
    for selector in [skip] if isinstance(skip, str) or not isinstance(skip, Iterable) else skip:
        if isinstance(selector, type) and issubclass(selector, Module):
            roots += [module for module in named.values() if isinstance(module, selector)]
        elif not isinstance(selector, str):
            got = type(selector).__name__
            raise bad_argument(op, "skip", "hold module names or classes", got, TypeError)
        elif selector in named:
            roots.append(named[selector])
        else:
            expected = "hold names from model.named_modules()"
            raise bad_argument(op, "skip", expected, repr(selector), ValueError)
    return {module for root in roots for module in root.modules()}
