"""The links lead somewhere, and the reference is current."""

import os
import re
import runpy

import pytest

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
