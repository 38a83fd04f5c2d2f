"""The tuning file, and what a made-up planner does with it."""

import json
import multiprocessing
from pathlib import Path

import pytest
import torch
from expecttest import assert_expected_inline

import hpc_ops
from hpc_ops import Plan, TuningFileError, cli
from hpc_ops.cli.doctor import checks
from hpc_ops.runtime import cards, winners
from hpc_ops.runtime.planner import Planner
from hpc_ops.runtime.winners import Winner
from tests.contract.planning import H100

FIXTURE = Path(__file__).with_name("version_1.json").read_text()
CARD, KEY = "Made-up card, 132 multiprocessors", "scatter((3,4),bfloat16,None,True)"
PLANS = [
    Plan("lesson", "", on_request=True),
    Plan("vendor", "", vendor=True),
    Plan("tiled", "", 64),
    Plan("tiled", "", 32),
    Plan("simple", ""),
]


@pytest.fixture
def choose(monkeypatch):
    monkeypatch.setattr(cards, "card", lambda device: H100)
    monkeypatch.setattr(cards, "name", lambda device: [CARD, "Another card"][device])
    planner = Planner("scatter", lambda card, *problem: PLANS)

    def choose(device=0, algorithm=None, strict=False, portable=False):
        with hpc_ops.settings(strict=strict, portable=portable):
            return planner(device, algorithm, torch.Size((3, 4)), torch.bfloat16, None, True)

    return choose


def store(plan, key=KEY):
    winners.add({CARD: {key: Winner(plan, 1.0, "vendor", 2.0)}})


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_version_1_steers_its_own_card_and_settings(file, choose, encoding, newline):
    file.write_text(FIXTURE, encoding, newline=newline)
    assert choose() == Plan("simple", "tuned: measured at 1.5 us", op="scatter", tuned=True)
    assert choose(strict=True, portable=True).name == "tiled:32"
    others = choose(strict=True), choose(device=1), choose(algorithm="tiled")
    assert [plan.name for plan in others] == ["tiled:64", "vendor", "tiled:64"]
    assert not any(plan.tuned for plan in others)


def test_the_file_is_written_as_version_1(file):
    file.write_text(FIXTURE)
    stored = winners.read()
    winners.clear()
    winners.add(stored)
    assert file.read_text() == FIXTURE


def test_choices_follow_the_file_and_the_folder(file, choose):
    assert choose().name == "vendor" and not list(file.parent.iterdir())
    store("tiled:32")
    assert choose().name == "tiled:32"
    with hpc_ops.settings(tuning_dir=file.parent / "other"):
        assert choose().name == "vendor"
    assert choose().name == "tiled:32"
    winners.clear()
    assert choose().name == "vendor"


@pytest.mark.parametrize("plan", ["tiled:16", "lesson", "vendor"])
def test_a_winner_that_may_not_run_is_ignored(choose, plan):
    store(plan, f"{KEY} strict")
    assert choose(strict=True) == Plan("tiled", "", 64, op="scatter")


def test_a_bad_file_is_named_and_left_alone(file, choose):
    entry = {"plan": "simple", "us": "fast"}
    contents = [
        b"",
        FIXTURE[:60].encode(),
        b"\xff\x00\xfe",
        b"[]",
        b'{"cards": {}}',
        b'{"version": 2, "cards": 0}',
        json.dumps({"version": 1, "cards": {CARD: {"relu(8)": entry}}}).encode(),
    ]
    problems = []
    for content in contents:
        winners.clear()
        file.write_bytes(content)
        with pytest.warns(RuntimeWarning, match=file.name) as warnings:
            assert choose().name == "vendor" and choose(strict=True).name == "tiled:64"
        for write in (lambda: store("simple"), lambda: hpc_ops.autotune(pytest.fail)):
            with pytest.raises(TuningFileError, match=str(file)):
                write()
        assert len(warnings) == 1 and file.read_bytes() == content
        finding = checks.read_tuning_file()
        assert finding.status is checks.Status.PROBLEM and "tune --clear" in finding.fix
        problems.append(finding.detail.removeprefix(f"{file}: ").partition(": ")[0])
    assert_expected_inline(
        "\n".join(problems),
        """\
expected JSON
expected JSON
'utf-8' codec can't decode byte 0xff in position 0
expected the file to be an object, got []
expected `version` to be a whole number, got null
expected version 1, got version 2, which a newer hpc_ops writes
expected `us` of relu(8) to be a number, got "fast\"""",
    )


def test_a_folder_that_cannot_be_written_is_refused_before_any_timing(file, choose):
    file.touch()
    with hpc_ops.settings(tuning_dir=file / "below"):
        assert choose().name == "vendor"
        with pytest.raises(TuningFileError, match="able to write"):
            hpc_ops.autotune(pytest.fail)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_processes_lose_none_of_each_others_winners():
    def work(name):
        for index in range(10):
            store("simple", f"{name}({index})")
            assert f"{name}({index})" in winners.read()[CARD]

    workers = [multiprocessing.get_context("fork").Process(target=work, args=n) for n in "abcd"]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert [worker.exitcode for worker in workers] == [0] * 4
    assert len(winners.read()[CARD]) == 40


def test_the_command_shows_and_clears(file, capsys):
    file.write_text(FIXTURE)
    assert cli.main(["tune", "--show"]) == 0
    assert_expected_inline(
        capsys.readouterr().out.replace(str(file), "FILE"),
        """\
2 tuned in FILE

Made-up card, 132 multiprocessors
scatter((3,4),bfloat16,None,True)
    simple at 1.5 us, was vendor at 2.25 us
scatter((3,4),bfloat16,None,True) strict portable
    tiled:32 at 3.0 us, was tiled:64 at 4.0 us
""",
    )
    file.write_text("damaged")
    assert cli.main(["tune", "--show"]) == 1 and str(file) in capsys.readouterr().err
    assert cli.main(["tune", "--clear"]) == 0 and not file.exists()


@pytest.mark.parametrize("call", ["lineal:1x2x3", "linear:1x2", "linear:1x0x3", "linear"])
def test_the_command_refuses_a_bad_call(call, capsys):
    with pytest.raises(SystemExit):
        cli.main(["tune", call])
    assert repr(call) in capsys.readouterr().err


@pytest.mark.parametrize("runs", [0, 1001, 2.5, True, "many", None])
def test_the_number_of_runs_is_checked(runs):
    with pytest.raises(hpc_ops.SettingsError, match="a whole number from 1 to 1000"):
        hpc_ops.settings(tuning_runs=runs)
