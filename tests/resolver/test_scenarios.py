"""Each table in scenarios/*.toml is a request, a target and what is on the indexes, with the right answer."""

from pathlib import Path

import pytest

from gpuenv.base.files import parse_toml
from tests.support.snapshots import wording

SCENARIOS = {
    f"{path.stem}/{name}": scenario
    for path in sorted((Path(__file__).parent / "scenarios").glob("*.toml"))
    for name, scenario in parse_toml(path.read_text(), path).items()
}
KEYS = {"request", "target", "publish", "file", "variant", "versions", "sources", "absent", "runs"}
KEYS |= {"warnings", "no_warnings", "error", "hints", "evidence", "oldest_driver", "notes", "reasons"}


@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario(name, resolve, publish, snapshot):
    scenario = SCENARIOS[name]
    assert set(scenario) <= KEYS
    for package in scenario.get("publish", []):
        publish(**package)
    if "file" in scenario:
        Path("requirements.txt").write_text(scenario["file"])

    result = resolve(*scenario["request"].split(), **scenario["target"])

    assert wording(result.json) == snapshot
    if "error" in scenario:
        assert result.code == 1, result.out
        error = result.json["error"]
        for words in scenario["error"]:
            assert words in error["message"]
        for words in scenario.get("hints", []):
            assert words in "\n".join(error["hints"])
        return
    assert result.code == 0, result.err
    plan = result.json
    packages = {package["name"]: package for package in plan["packages"]}
    assert {name: result.versions.get(name) for name in scenario["versions"]} == scenario["versions"]
    assert not set(scenario.get("absent", [])) & set(packages)
    runs = scenario.get("runs", "native")
    assert [gpu["runs"] for gpu in plan["gpus"]] == (
        [runs] * len(plan["gpus"]) if isinstance(runs, str) else runs
    )
    for key in {"variant", "oldest_driver"} & set(scenario):
        assert plan[key] == scenario[key]
    for key, field in (("sources", "source"), ("evidence", "evidence"), ("reasons", "reason")):
        for package, expected in scenario.get(key, {}).items():
            assert expected in packages[package][field]
    for key in ("warnings", "notes"):
        for words in scenario.get(key, []):
            assert words in "\n".join(plan[key])
    for words in scenario.get("no_warnings", []):
        assert words not in "\n".join(plan["warnings"])
