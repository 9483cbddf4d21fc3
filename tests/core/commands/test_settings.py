"""How the file of `keepstep run --config`, KEEPSTEP and a script's own callbacks add up."""

from pathlib import Path

import pytest

from keepstep import ConfigurationError
from keepstep._commands import config_file
from keepstep._config import (
    AutoMicrobatchOptions,
    KeepStepOptions,
    Options,
    requests_from_environment,
    winning_requests,
)
from keepstep._report import with_argument
from keepstep._under_run import run_variables

CLEAN = """
lockstep = false

[auto_microbatch]
weight = "tokens"

[hang_report]
slow_after = false
"""
AS_A_CALLBACK = KeepStepOptions(
    lockstep=False, auto_microbatch={"weight": "tokens"}, hang_report={"slow_after": None}
)


def options_of(*callbacks):
    return {name: request.options for name, request in winning_requests(callbacks).items()}


@pytest.fixture
def under_run(monkeypatch):
    def guards(text, *callbacks, variable="", encoding="utf-8"):
        Path("keepstep.toml").write_bytes(text.encode(encoding))
        monkeypatch.setenv("KEEPSTEP", variable)
        for name, value in run_variables(config_file.read(Path("keepstep.toml"))).items():
            monkeypatch.setenv(name, value)
        added = Options()
        added._requests = requests_from_environment()
        return options_of(*callbacks, added)

    return guards


def test_with_no_settings_all_guards_are_on(under_run):
    assert under_run("") == options_of(KeepStepOptions())


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("auto_microbatch", "AutoMicrobatch").replace("_", "-"),
        'lockstep = false\nauto_microbatch = {weight = "tokens"}\nhang_report.slow_after = false',
    ],
)
def test_a_file_gives_what_the_same_arguments_give(under_run, text):
    assert under_run(text) == options_of(AS_A_CALLBACK)


def test_the_variable_chooses_the_guards(under_run):
    chosen = under_run(CLEAN, variable="AutoMicrobatch, lockstep")
    assert chosen == options_of(AutoMicrobatchOptions(weight="tokens"))
    assert under_run(CLEAN, variable="off") == {}


def test_text_survives_the_environment_and_a_folder_is_made_absolute(under_run):
    guards = under_run("""train_mode.keep_eval = ['é "$x" %20']\nhang_report.report_dir = 'reports'""")
    assert guards["TrainMode"] == {"keep_eval": ('é "$x" %20',)}
    assert guards["HangReport"]["report_dir"] == str(Path.cwd() / "reports")


def test_the_file_fills_in_for_a_scripts_callback_and_overrules_nothing_in_it(under_run):
    assert under_run(CLEAN, KeepStepOptions()) == options_of(AS_A_CALLBACK)
    assert under_run(CLEAN, AS_A_CALLBACK) == options_of(AS_A_CALLBACK)
    assert "TrainMode" not in under_run(CLEAN, KeepStepOptions(train_mode=False))
    with pytest.raises(ConfigurationError, match=r"AutoMicrobatch is set up twice.*--config.*'samples'"):
        under_run(CLEAN, AutoMicrobatchOptions(weight="samples"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("lockstap = false", "no guard 'lockstap'. Did you mean 'lockstep'"),
        ('weight = "tokens"', r"Put it under a line \[auto_microbatch\]"),
        ('[auto_microbatch]\nwieght = "tokens"', "no argument 'wieght'. Did you mean 'weight'"),
        ('[auto_microbatch]\nweight = "words"', 'weight= takes "samples", "tokens", "sum"'),
        ("[hang_report]\nslow_after = 1979-05-27", "slow_after= takes a positive float"),
        ('lockstep = "no"', "lockstep= takes True, False or a dict"),
        ("lockstep = false\nLockstep = true", "lockstep is given twice"),
        ("model: gpt2", "not valid TOML.*line 1.*goes after the command's name"),
    ],
)
def test_a_wrong_file_is_refused_with_its_cause(under_run, text, cause):
    with pytest.raises(ConfigurationError, match=f"keepstep.toml.*{cause}"):
        under_run(text)


def test_a_file_in_another_encoding_is_refused(under_run):
    with pytest.raises(ConfigurationError, match="not valid TOML in UTF-8"):
        under_run(CLEAN, encoding="utf-16")


@pytest.mark.parametrize(
    ("option", "argument", "value"),
    [("lockstep", "skip_non_finite", True), ("hang_report", "check_drift_every", None)],
)
def test_advice_gives_a_line_for_the_file(under_run, option, argument, value):
    under_run("")
    line = with_argument(option, argument, repr(value)).split("`")[1]
    assert under_run(line) == options_of(KeepStepOptions(**{option: {argument: value}}))
