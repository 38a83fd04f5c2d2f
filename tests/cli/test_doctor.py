import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import hpc_ops
from build_support.sources import find_families
from hpc_ops.cli import main
from hpc_ops.cli.doctor import checks, trials
from hpc_ops.cli.doctor.checks import Status
from hpc_ops.cli.doctor.machine import Build, Driver, Gpu, Machine, inspect_machine

ROOT = Path(__file__).parents[2]
BUILD = Build(("8.0", "9.0", "9.0+PTX"), ("gemm", "reduction"), (13, 0))
HEALTHY = Machine(
    torch_version="2.11.0+cu130",
    torch_cuda=(13, 0),
    driver=Driver((13, 0), cards=1),
    gpus=(Gpu("cuda:0", "H100", (9, 0), 80 << 30),),
    torch_error=None,
    visible_devices=None,
    build=BUILD,
    load_error=None,
    families=BUILD.families,
)


def with_card(capability, *architectures):
    build = BUILD._replace(architectures=architectures or BUILD.architectures)
    return {"gpus": (HEALTHY.gpus[0]._replace(capability=capability),), "build": build}


def problems(changes, require_gpu=False):
    findings = checks.diagnose(HEALTHY._replace(**changes), require_gpu)
    return [finding for finding in findings if finding.status is Status.PROBLEM]


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"torch_version": "2.14.1"},
        {"driver": None, "gpus": (), "build": None},
        *(with_card(capability) for capability in [(7, 5), (8, 6), (10, 0), (12, 0)]),
    ],
)
def test_machines_with_nothing_to_fix(changes):
    assert problems(changes) == []


@pytest.mark.parametrize(
    ("changes", "detail", "fix"),
    [
        ({"torch_version": "2.10.0"}, "supports 2.11 to 2.14", "pip install"),
        ({"torch_cuda": None, "gpus": ()}, "built without CUDA", "Install a CUDA build"),
        ({"driver": Driver((12, 4), 1), "gpus": ()}, "built for CUDA 13.0", "release 580"),
        ({"driver": Driver((13, 0), 0, "mismatch"), "gpus": ()}, "mismatch", "nvidia-smi"),
        ({"gpus": (), "torch_error": "busy"}, "torch says: busy", "is_available"),
        ({"build": None}, "not built", "pip install ."),
        ({"build": None, "load_error": "undefined symbol"}, "undefined symbol", "pip install ."),
        ({"families": ("gemm", "moe")}, "it lacks moe", "HPC_OPS_BUILD_FAMILIES"),
        (with_card((8, 6), "9.0", "9.0+PTX"), "no code for it", 'TORCH_CUDA_ARCH_LIST="8.6"'),
        (with_card((9, 0), "8.0", "8.0+PTX"), "no code for it", 'TORCH_CUDA_ARCH_LIST="9.0"'),
        (with_card((12, 0), "8.0", "9.0"), "no code for it", 'TORCH_CUDA_ARCH_LIST="12.0"'),
    ],
)
def test_each_problem_comes_with_its_fix(changes, detail, fix):
    first = problems(changes)[0]
    assert detail in first.detail
    assert fix in first.fix


def test_a_hidden_card_is_a_problem_only_if_one_is_required():
    changes = {"driver": Driver((13, 0), 0), "gpus": (), "visible_devices": ""}
    assert problems(changes) == []
    (problem,) = problems(changes, require_gpu=True)
    assert "CUDA_VISIBLE_DEVICES='' shows no card" in problem.detail


def test_a_wrong_result_is_a_problem(monkeypatch):
    trial = trials.TRIALS[0]
    wrong = trial._replace(stock=lambda *arguments: 2 * trial.stock(*arguments))
    monkeypatch.setattr(trials, "TRIALS", [wrong, trial])
    assert [finding.status for finding in trials.try_out("cpu")] == [Status.PROBLEM, Status.OK]


@pytest.mark.skipif(not (ROOT / "csrc").is_dir(), reason="needs the kernels' sources")
def test_it_expects_the_families_that_a_full_build_has():
    assert list(inspect_machine().families) == find_families(ROOT)


def test_this_machine(capsys):
    with hpc_ops.settings():
        status = main(["doctor"])
    printed = capsys.readouterr().out
    assert status == ("PROBLEM" in printed)
    assert "failed" not in printed
    assert "cpu       linear in bfloat16 is right, on stock PyTorch" in printed
    if torch.cuda.is_available():
        assert "cuda:0    layer_norm in bfloat16 is right, on hpc_ops's kernel" in printed


@pytest.mark.slow
def test_a_misspelt_setting_is_diagnosed():
    environment = os.environ | {"HPC_OPS_STRCT": "1", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "hpc_ops", "doctor"]
    run = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert run.returncode == 1
    assert "did you mean 'strict'" in run.stdout
    assert run.stdout.endswith("\n1 problem found.\n")
