import json
from dataclasses import replace

import pytest
import torch

from benchmarks import host
from benchmarks.runner import cli, report
from benchmarks.runner.results import Row

QUICK = ["--device", "cpu", "--peaks", "1", "1", "--samples", "1", "--sample-ms", "0.1"]


@pytest.fixture
def page(tmp_path, monkeypatch):
    path = tmp_path / "benchmarks.md"
    path.write_text(cli.PAGE.read_text().replace("host with", "earlier with") + "tail\n")
    monkeypatch.setattr(cli, "PAGE", path)
    return path


def test_a_run_reaches_the_docs(tmp_path, page, capsys):
    results = tmp_path / "out" / "host.json"
    assert cli.main(["host", "-k", "rms", "--json", str(results), *QUICK]) == 0
    assert "0 of 2 cases failed" in capsys.readouterr().out
    assert json.loads(results.read_text())["setup"]["versions"]["torch"] == torch.__version__

    before = page.read_text()
    assert cli.main(["--docs", str(results)]) == 0
    once = page.read_text()
    assert once.count("| rms_norm host with grad") == 1 and once.endswith("tail\n")
    cli.main(["--docs", str(results), str(results)])
    assert page.read_text() == once
    assert set(before.splitlines()) <= set(once.splitlines()), "another card's tables are kept"


def test_a_failure_sets_the_exit_status_and_stops_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "CASES", [replace(host.CASES[0], ours=torch.add), host.CASES[1]])
    results = tmp_path / "host.json"
    assert cli.main(["host", "--json", str(results), *QUICK]) == 1
    wrong, right = json.loads(results.read_text())["rows"]
    assert "AssertionError" in wrong["error"] and right["ratio"] > 0


@pytest.mark.parametrize("pattern", ["rms_norm fwd+bwd", r"^rms.*\+"])
def test_a_filter_is_a_substring_or_a_regex(pattern, capsys):
    cli.main(["reduction", "--list", "-k", pattern])
    assert capsys.readouterr().out.count("reduction: rms_norm fwd+bwd") == 3


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["runner"], "family: expected any of"),
        (["host", "-k", "("], "--filter: expected a match"),
        (["host", "--peers", "lyger"], "--peers: expected any of"),
        (["host", "--samples", "0"], "expected over 0"),
        (["--docs", __file__], "expected a file written by --json"),
    ],
)
def test_bad_arguments_are_named(argv, message, page, capsys):
    with pytest.raises(SystemExit):
        cli.main(argv)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("clock", "target", "peer_us", "ratio", "verdict"),
    [
        ("device", 1, 98.1, "0.98x", "1x met"),
        ("device", 1, 97, "0.97x", "1x short"),
        ("device", 1.1, 109, "1.09x", "1.1x short"),
        ("host", 1 / 1.7, 60, "1.67x cost", "at most 1.7x met"),
        ("host", 1 / 1.7, 50, "2.00x cost", "at most 1.7x short"),
    ],
)
def test_targets_are_judged_against_the_best_peer(clock, target, peer_us, ratio, verdict):
    times = {"ours": 100, "default": 1, "eager": 500, "compile": peer_us}
    cells = report.cells(Row("family", "case", False, clock, target, times))
    assert (cells["Ratio"], cells["Target"]) == (ratio, verdict)
