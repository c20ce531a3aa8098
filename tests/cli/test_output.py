"""What people see in a terminal and in a log."""

import re
from pathlib import Path

import pytest

from gpuenv.cli.main import COMMANDS
from gpuenv.cli.output import wrap

LAB = "host,gpu,driver\nnode07,Tesla P40,470.256.02\nnode08,A30,535.183.01\ndesk,RTX 5090,580.95.05\n"
SPLIT = ("resolve", "torch", "torchvision", "--machine", "lab.csv", "--split", "--python-version", "3.11")
WHY = "the newest that keeps the machines on one version, or on few"


@pytest.fixture(autouse=True)
def lab():
    Path("lab.csv").write_text(LAB)


def widest(text):
    return max(map(len, text.splitlines()))


def test_a_terminal_gets_colour_and_lines_that_fit(on_screen, indexes, monkeypatch):
    coloured = on_screen(*SPLIT)
    monkeypatch.setenv("NO_COLOR", "1")
    plain = on_screen(*SPLIT)

    assert "\x1b[1;33mwarning:\x1b[0m" in coloured
    assert plain == re.sub(r"\x1b\[[\d;]*m", "", coloured)
    assert widest(plain) <= 80
    assert WHY in " ".join(plain.split())


def test_a_log_gets_a_table_that_fits_and_one_line_for_each_message(gpuenv, indexes):
    result = gpuenv(*SPLIT)

    assert widest("\n".join(line for line in result.out.splitlines() if line.startswith("  "))) <= 80
    assert WHY in " ".join(result.out.split())
    assert all(line.startswith("warning: ") for line in result.err.splitlines())
    assert "\x1b" not in result.out + result.err


def test_many_packages_share_one_column_of_verdicts(gpuenv, indexes, monkeypatch):
    monkeypatch.setattr("gpuenv.cli.plan_view._PACKAGE_COLUMNS", 1)

    rows = [line.split() for line in gpuenv(*SPLIT).out.splitlines()]

    assert ["machines", "GPUs", "driver", "runs"] in rows
    assert ["node08", "A30", "(8.0)", "535.183.01", "native"] in rows


def test_a_wide_terminal_is_used(gpuenv, indexes, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")

    assert WHY in gpuenv(*SPLIT).out


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        ("one two three four", ["one two", "three four"]),
        ("say so with `--gpu none`.", ["say so with", "`--gpu none`."]),
        (
            'this works: gpuenv lock torch --gpu "RTX 3090"',
            ["this works:", 'gpuenv lock torch --gpu "RTX 3090"'],
        ),
        ("gpuenv reads only this", ["gpuenv reads", "only this"]),
        ("  a/path/that/is/long here", ["  a/path/that/is/long", "here"]),
    ],
)
def test_wrapping_cuts_no_word_and_no_command(text, lines):
    assert wrap(text, 12) == lines


def test_quiet_keeps_only_warnings_and_verbose_adds_requests(gpuenv, indexes):
    lock = ("lock", "torch", "--gpu", "A100", "--python-version", "3.11")

    verbose, usual, quiet = gpuenv("-v", *lock), gpuenv(*lock), gpuenv(*lock, "-q")

    def kinds(result):
        return {line.split()[0] for line in result.err.splitlines()}

    assert kinds(verbose) == {"debug:", "warning:", "Locked"}
    assert (kinds(usual), kinds(quiet)) == ({"warning:", "Locked"}, {"warning:"})
    assert verbose.out == usual.out == quiet.out


def test_help_fits_and_is_not_cut_off(gpuenv):
    assert not re.search(r"\w\.\.\.$", gpuenv("--help").out, re.MULTILINE)
    assert all(widest(gpuenv(name, "--help").out) <= 80 for name in COMMANDS)


@pytest.mark.parametrize(
    "command",
    ["detect", "resolve torch", "lock torch", "install torch --dry-run", "check pins.txt", "explain log.txt"],
)
def test_an_odd_name_stays_text_in_every_command(gpuenv, indexes, command):
    Path("pins.txt").write_text("torch==2.7.1\n")
    Path("log.txt").write_text("CUDA error: no kernel image is available for execution on the device\n")

    result = gpuenv(*command.split(), "--gpu=-x\"a'b\nforged\x1b[31m (8.6)")

    assert result.code in (0, 1), result.err
    assert not re.search(r"\x1b|^forged", result.out + result.err, re.MULTILINE)
