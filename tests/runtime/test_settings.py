import logging
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from expecttest import assert_expected_inline

import hpc_ops
from hpc_ops.runtime import config
from hpc_ops.runtime.config import Settings


@pytest.fixture
def load(tmp_path):
    """Loads the settings of a user who has these variables, and this file in the usual place."""

    def load(file=None, **variables):
        if file is not None:
            (tmp_path / "hpc_ops").mkdir(exist_ok=True)
            data = file if isinstance(file, bytes) else file.encode()
            (tmp_path / "hpc_ops" / "config.toml").write_bytes(data)
        return config.load({"XDG_CONFIG_HOME": str(tmp_path), **variables})

    return load


def complaint(function, *args, **kwargs):
    with pytest.raises(hpc_ops.SettingsError) as caught:
        function(*args, **kwargs)
    return str(caught.value)


def test_blocks_nest_and_restore_after_an_error():
    before = hpc_ops.current_settings()
    with hpc_ops.settings(strict=True, nvtx=False) as outer:
        with pytest.raises(KeyError), hpc_ops.settings(nvtx=True) as inner:
            assert (inner.strict, inner.nvtx) == (True, True)
            raise KeyError
        assert hpc_ops.current_settings() == outer
    assert hpc_ops.current_settings() == before


def test_a_plain_call_lasts_and_reaches_other_threads():
    with hpc_ops.settings(portable=False), ThreadPoolExecutor(1) as pool:
        hpc_ops.settings(portable=True)
        assert pool.submit(hpc_ops.current_settings).result().portable


def test_a_refused_change_changes_nothing(tmp_path):
    before = hpc_ops.current_settings()
    complaint(hpc_ops.settings, nvtx=True, strict="maybe")
    assert "`log_file` to be writable" in complaint(hpc_ops.settings, nvtx=True, log_file=tmp_path)
    assert hpc_ops.current_settings() == before


def test_without_a_file_or_variables_the_defaults_hold(load):
    assert load(HPC_OPS_STRICT="", HPC_OPS_BUILD_KERNELS="0", PATH="x") == Settings()


def test_variables_override_the_file(load):
    file = 'strict = true\nnvtx = true\nlog_level = "info"'
    assert load(file, HPC_OPS_STRICT="off") == Settings(nvtx=True, log_level="INFO")


@pytest.mark.parametrize("word", ["1", "true", "True", "YES", " on "])
def test_switches_take_the_usual_words(load, word):
    assert load(HPC_OPS_PORTABLE=word).portable is True


def test_a_file_saved_on_windows(load):
    assert load("\ufeffstrict = true\r\nnvtx = true\r\n") == Settings(strict=True, nvtx=True)


def test_a_named_file_replaces_the_usual_one_and_must_exist(load, tmp_path):
    named = tmp_path / "other.toml"
    assert "expected a readable TOML file" in complaint(load, HPC_OPS_CONFIG=str(named))
    named.write_text("nvtx = true")
    assert load("strict = true", HPC_OPS_CONFIG=str(named)) == Settings(nvtx=True)


def test_messages(load, tmp_path):
    messages = [
        complaint(hpc_ops.settings, strct=True),
        complaint(hpc_ops.settings, strict=None),
        complaint(hpc_ops.settings, log_file=3),
        complaint(load, HPC_OPS_LOG_LEVEL="loud"),
        complaint(load, HPC_OPS_COLOUR="1"),
        complaint(load, "log-level = 'info'"),
        complaint(load, "strict = true\nnvtx: true"),
        complaint(load, "strict = true".encode("utf-16")),
    ]
    assert_expected_inline(
        "\n".join(messages).replace(str(tmp_path), "~"),
        """\
hpc_ops.settings: unknown setting 'strct' (did you mean 'strict'?); the settings are strict, portable, nvtx, log_level, log_file, tuning_dir, tuning_runs
hpc_ops.settings: expected `strict` to be true or false, got None
hpc_ops.settings: expected `log_file` to be a path, got 3
hpc_ops: variable HPC_OPS_LOG_LEVEL: expected `log_level` to be one of DEBUG, INFO, WARNING, ERROR, CRITICAL, got 'loud'
hpc_ops: variable HPC_OPS_COLOUR: unknown setting 'colour'; the settings are strict, portable, nvtx, log_level, log_file, tuning_dir, tuning_runs
hpc_ops: config file ~/hpc_ops/config.toml: unknown setting 'log-level' (did you mean 'log_level'?); the settings are strict, portable, nvtx, log_level, log_file, tuning_dir, tuning_runs
hpc_ops: config file ~/hpc_ops/config.toml: expected a readable TOML file in UTF-8: Expected '=' after a key in a key/value pair (at line 2, column 5)
hpc_ops: config file ~/hpc_ops/config.toml: expected a readable TOML file in UTF-8: 'utf-8' codec can't decode byte 0xff in position 0: invalid start byte""",
    )


@pytest.mark.parametrize("enter", [hpc_ops.settings, hpc_ops.explain])
def test_compiled_code_may_not_enter(enter):
    def function(x):
        with enter():
            return x + 1

    with pytest.raises(Exception, match="around a compiled function"):
        torch.compile(function, backend="eager", fullgraph=True)(torch.ones(1))


@pytest.mark.slow
def test_import_neither_starts_cuda_nor_fails_on_a_bad_variable():
    program = """
import sys, torch, hpc_ops
print(torch.cuda.is_initialized(), "hpc_ops._C" in sys.modules, "torch._dynamo" in sys.modules)
hpc_ops.matmul(torch.ones(2), torch.ones(2))
"""
    environment = os.environ | {"HPC_OPS_STRCT": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, text=True
    )
    assert done.stdout.split() == ["False"] * 3
    assert "SettingsError: hpc_ops: variable HPC_OPS_STRCT: unknown setting" in done.stderr


def test_the_log_file_takes_what_the_level_allows(tmp_path):
    logger, file = logging.getLogger("hpc_ops"), tmp_path / "größe.log"
    with hpc_ops.settings(log_file=file, log_level=None):
        logger.info("größe")
        logger.debug("too detailed")
        with hpc_ops.settings(log_level="debug"):
            hpc_ops.matmul(torch.ones(2), torch.ones(2))
    logger.warning("too late")
    assert [line.split(" ", 2)[2] for line in file.read_text("utf-8").splitlines()] == [
        "hpc_ops INFO größe",
        "hpc_ops DEBUG matmul: reference (a tensor is on the cpu device)",
    ]


def test_a_level_alone_logs_to_stderr(capsys, monkeypatch):
    monkeypatch.setattr(logging.getLogger(), "handlers", [])
    with hpc_ops.settings(log_level="DEBUG", log_file=None):
        hpc_ops.matmul(torch.ones(2), torch.ones(2))
    assert capsys.readouterr().err.count("matmul: reference") == 1


def test_the_applications_own_logging_is_served_and_left_alone(caplog):
    with caplog.at_level(logging.DEBUG, "hpc_ops"), hpc_ops.settings(nvtx=True):
        hpc_ops.matmul(torch.ones(2), torch.ones(2))
    assert caplog.messages == ["matmul: reference (a tensor is on the cpu device)"]


@pytest.mark.gpu
def test_nvtx_ranges_are_opened_only_when_asked_for(device, monkeypatch):
    opened, push = [], torch.cuda.nvtx.range_push
    monkeypatch.setattr(
        torch.cuda.nvtx, "range_push", lambda name: opened.append(name) or push(name)
    )
    x = torch.ones(2, 8, device=device, requires_grad=True)
    for nvtx in (False, True):
        with hpc_ops.settings(nvtx=nvtx):
            hpc_ops.rms_norm(x, (8,)).sum().backward()
    assert opened == ["hpc_ops::rms_norm", "hpc_ops::norm_backward"]
