"""The links lead somewhere, and the reference is current."""

import os
import re
import runpy

import pytest

from gpuenv.base.files import parse_toml
from tests.docs.pages import PAGES, ROOT, text_of


@pytest.mark.parametrize("page", PAGES.values(), ids=PAGES)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        linked = page.parent / path if path else page
        assert os.path.exists(linked), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", linked.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def test_the_reference_is_current():
    expected = runpy.run_path(str(ROOT / "docs/generate.py"))["commands_page"]()

    assert text_of("reference/commands.md") == expected, "run `python docs/generate.py`"


@pytest.mark.parametrize("page", ["CONTRIBUTING.md", "internals/architecture.md"])
def test_the_paths_that_maintainers_are_sent_to_exist(page):
    paths = re.findall(r"`(\w+/[\w/.]*)`", text_of(page))

    assert paths
    assert [path for path in paths if not any((top / path).exists() for top in (ROOT, ROOT / "gpuenv"))] == []


def test_the_layers_are_those_of_the_import_contract():
    project = parse_toml((ROOT / "pyproject.toml").read_text(encoding="utf-8"), ROOT / "pyproject.toml")
    table = text_of("internals/architecture.md").partition("## Layers")[2].partition("\n## ")[0]

    rows = [
        " | ".join(re.findall(r"\w+", cell)) for cell in re.findall(r"^\| (`.*?`) \|", table, re.MULTILINE)
    ]

    assert rows == project["tool"]["importlinter"]["contracts"][0]["layers"]
