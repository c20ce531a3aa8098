"""The hashes that a requirements file gives for the GPU stack."""

import re
from pathlib import Path

import pytest

WRONG = "sha256:" + "0" * 64


@pytest.fixture
def lock(gpuenv, indexes):
    def run(text, gpu="A100", driver="580.95", python="3.12"):
        Path("requirements.txt").write_text(text)
        target = ["--gpu", gpu, "--driver", driver, "--python-version", python, "--platform", "linux-x86_64"]
        return gpuenv("lock", "-r", "requirements.txt", *target)

    return run


def hash_of(name, text):
    return re.search(rf"^{name}\b.*?(sha256:\w+)", text, re.MULTILINE | re.DOTALL)[1]


def test_a_wrong_hash_for_torch_stops_the_lock(lock):
    result = lock(f"torch==2.7.1 --hash={WRONG}\n")

    assert (result.code, result.out) == (3, "")
    assert "no file of torch==2.7.1 has the hash that the requirements give" in result.err


def test_a_wrong_hash_for_a_companion_stops_the_lock(lock, publish):
    publish("xformers", "0.0.31", code="8.0", cudart=12, requires=["torch==2.7.1"])

    result = lock(f"xformers==0.0.31 --hash={WRONG}\n")

    assert result.code == 3
    assert "no file of xformers==0.0.31" in result.err


def test_the_right_hash_among_others_is_kept(lock):
    right = hash_of("torch", lock("torch==2.7.1\n").out)

    result = lock(f"--no-require-hashes\ntorch==2.7.1 --hash={WRONG} --hash={right}\n")

    assert hash_of("torch", result.out) == right
    assert "hashes given" not in result.err


@pytest.mark.parametrize("elsewhere", [{"python": "3.11"}, {"gpu": "K80", "driver": "470.82"}], ids=str)
def test_the_hash_of_the_authors_file_gives_way_only_when_told_to(lock, elsewhere):
    authors = hash_of("torch", lock("torch==2.7.1\n").out)

    refused = lock(f"torch==2.7.1 --hash={authors}\n", **elsewhere)
    result = lock(f"--no-require-hashes\ntorch==2.7.1 --hash={authors}\n", **elsewhere)

    assert (refused.code, refused.out) == (1, "")
    assert "none was given for the file that suits this target" in refused.err
    assert hash_of("torch", result.out) != authors
    assert "the hashes given for torch==2.7.1 are of other files" in result.err
