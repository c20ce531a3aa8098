"""Resolving for the detected machine, through the real pynvml and a fake driver."""

from tests.support.nvml import FakeGpu, computer, driver_libraries, uuid_of

__all__ = ["computer", "driver_libraries"]


def test_a_display_card_that_blocks_everything_can_be_hidden(computer, indexes, monkeypatch):
    computer.nvml(
        FakeGpu("GeForce GT 710", "3.5"), FakeGpu("RTX A5000", "8.6"), driver="470.256.02", cuda="11.4"
    )

    code, blocked = computer.gpuenv("resolve", "torch==2.7.1", "--python-version", "3.12")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", uuid_of(1))
    _, plan = computer.gpuenv("resolve", "torch==2.7.1", "--python-version", "3.12")

    assert code == 1
    assert "GeForce GT 710 (3.5)" in blocked["error"]["message"]
    assert f"set CUDA_VISIBLE_DEVICES={uuid_of(1)[:12]}" in " ".join(blocked["error"]["hints"])
    assert (plan["variant"], [gpu["name"] for gpu in plan["gpus"]]) == ("cu118", ["RTX A5000"])


def test_an_amd_card_is_named_with_the_variant_to_ask_for(computer, indexes):
    computer.pci("1002", "74a1", kind="0x120000")

    _, unasked = computer.gpuenv("resolve", "torch", "--python-version", "3.12")
    _, asked = computer.gpuenv("resolve", "torch", "--python-version", "3.12", "--variant", "rocm7.2")

    assert unasked["variant"] == "cpu"
    assert "ask for `--variant rocm" in " ".join(unasked["warnings"])
    assert (asked["variant"], [gpu["runs"] for gpu in asked["gpus"]]) == ("rocm7.2", ["unknown"])


def test_an_amd_card_is_not_called_native_or_given_intels_build(computer, indexes):
    computer.pci("1002", "74a1", kind="0x120000")
    request = ["resolve", "torch", "--python-version", "3.12", "--variant"]

    code, strict = computer.gpuenv(*request, "rocm7.2", "--strict")
    _, wrong = computer.gpuenv(*request, "xpu")

    assert code == 1
    assert "is `unknown`" in strict["error"]["message"]
    assert [gpu["runs"] for gpu in wrong["gpus"]] == ["no"]
    assert "the xpu build does not use it: ask for `--variant rocm" in " ".join(wrong["warnings"])
    assert "unknown" not in " ".join(wrong["warnings"])
