from pathlib import Path

import pytest

P40 = ("node07", "Tesla P40", "470.82")
A30 = ("node08", "A30", "535.183")
PASCAL = ("old", "GTX 1080 Ti", "580.95")
BLACKWELL = ("desk", "RTX 5090", "580.95")


@pytest.fixture
def fleet(gpuenv, indexes):
    def run(machines, *arguments):
        tables = (
            f'[[machine]]\nname = "{name}"\ngpus = ["{gpu}"]\ndriver = "{driver}"\n'
            f'platform = "{platform[0] if platform else "linux-x86_64"}"\n'
            for name, gpu, driver, *platform in machines
        )
        Path("lab.toml").write_text("version = 1\n" + "".join(tables))
        return gpuenv("resolve", *arguments, "--machine", "lab.toml", "--python-version", "3.12")

    return run


def torch_of(plan):
    return [package["version"] for package in plan["packages"] if package["name"] == "torch"]


def test_the_machine_that_holds_the_rest_back_is_named(fleet):
    result = fleet([P40, A30], "torch", "torchvision")

    assert "without node07's driver 470.82 you would get torch 2.14.1" in result.out
    assert ["node08", "A30", "(8.0)", "535.183", "native", "native"] in map(
        str.split, result.out.splitlines()
    )


def test_a_gpu_is_blamed_where_the_driver_is_not(fleet):
    notes = fleet([PASCAL, ("new", "A100", "580.95")], "torch", "--json").json["notes"]

    assert notes == ["without old's GTX 1080 Ti (6.1) you would get torch 2.16.0"]


def test_no_common_stack_suggests_a_split(fleet):
    result = fleet([P40, A30, BLACKWELL], "torch")

    assert result.code == 1
    assert "in node07" in result.err
    assert "add `--split`" in result.err


def test_a_split_is_the_fewest_stacks_on_one_version(fleet):
    groups = fleet([P40, A30, BLACKWELL], "torch", "--split", "--json").json["groups"]

    assert len(groups) == 2
    assert sorted(name for group in groups for name in group["machines"]) == ["desk", "node07", "node08"]
    assert sorted(version for group in groups for version in torch_of(group)) == [
        "2.7.1+cu118",
        "2.7.1+cu128",
    ]


def test_a_split_keeps_a_cap_from_the_tree(fleet, publish):
    publish("trainer", "1", requires=["torch<2.10"])

    groups = fleet([PASCAL, BLACKWELL], "trainer", "--split", "--json").json["groups"]

    assert {version.partition("+")[0] for group in groups for version in torch_of(group)} == {"2.9.1"}


def test_a_fleet_that_needs_no_split_gets_one_group(fleet):
    assert [g["machines"] for g in fleet([P40, A30], "torch", "--split", "--json").json["groups"]] == [
        ["node07", "node08"]
    ]


def test_a_machine_that_nothing_serves_fails_the_split(fleet):
    result = fleet([P40, BLACKWELL], "torch>=2.8", "--split")

    assert result.code == 1
    assert "driver 470.82" in result.err


def test_windows_and_linux_share_a_version_through_markers(fleet):
    plan = fleet([P40, ("pc", "RTX 3090", "581.15", "windows-x86_64")], "torch", "--json").json

    torches = {p["marker"].split("'")[1]: p["version"] for p in plan["packages"] if p["name"] == "torch"}
    assert torches == {"linux": "2.7.1+cu118", "win32": "2.7.1+cu128"}


def test_a_split_pairs_platforms_by_variant(fleet):
    windows = ("pc", "RTX 5090", "581.15", "windows-x86_64")

    groups = fleet([P40, BLACKWELL, windows], "torch==2.7.1", "--split", "--json").json["groups"]

    assert {group["variant"]: group["machines"] for group in groups} == {
        "cu118": ["node07"],
        "cu128": ["desk", "pc"],
    }


KEPLER_ON_WINDOWS = ("win", "K80", "472.12", "windows-x86_64")


def test_a_hint_about_pins_holds_on_every_platform(fleet):
    hints = fleet([PASCAL, KEPLER_ON_WINDOWS], "torch==2.16.0", "--json").json["error"]["hints"]

    assert hints[0].startswith('this works: gpuenv resolve "torch==2.7.1"')


def test_a_pin_is_relaxed_once_for_all_platforms(fleet):
    plan = fleet([PASCAL, KEPLER_ON_WINDOWS], "torch==2.16.0", "--relax", "--json").json

    assert torch_of(plan) == ["2.7.1", "2.7.1+cu118"]
    assert [w for w in plan["warnings"] if "relaxed" in w] == [
        "relaxed: torch==2.16.0 -> torch==2.7.1 (a downgrade)"
    ]


def test_a_split_names_its_machines_and_warns_of_an_old_torch(fleet):
    result = fleet([P40, BLACKWELL], "torch", "--split")

    assert sorted(line.split(", ")[1] for line in result.out.splitlines() if "Group" in line) == [
        "desk",
        "node07",
    ]
    assert "more than 12 months behind torch 2.16.0" in result.err
