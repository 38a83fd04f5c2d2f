"""No public function and no op escapes the contract."""

import torch
from torch.overrides import TorchFunctionMode

import hpc_ops
from tests.contract.case import Make
from tests.contract.discovery import FAMILIES
from tests.contract.memory import twin
from tests.contract.trial import OpRecorder, on_kernels, run


class FunctionRecorder(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.functions = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.functions.add(function)
        return function(*args, **(kwargs or {}))


def _run_every_case(device):
    for case in (case for cases in FAMILIES.values() for case in cases if not case.large):
        call = case.inputs(Make(device, case.dtypes[0])).map(twin)
        with on_kernels(case, case.dtypes[0]):
            run(case.ours, call, case.mutates)


def test_every_public_function_has_a_case(device):
    with FunctionRecorder() as recorder:
        _run_every_case(device)
    names = [*vars(hpc_ops).values(), *vars(hpc_ops.random).values()]
    public = {function for function in names if hasattr(function, "algorithms")}
    assert public and not {function.__name__ for function in public - recorder.functions}


def test_every_op_is_reached_by_a_case(device):
    with OpRecorder() as recorder:
        _run_every_case(device)
    ours = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("hpc_ops::")}
    assert {op.name() for op in recorder.calls} == ours
