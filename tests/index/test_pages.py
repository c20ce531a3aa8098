import json
from urllib.parse import urljoin, urlsplit

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuenv.index.pages import MAX_BASE, NotAnIndexError, name_and_version, parse_page
from gpuenv.model.links import DistFile

pytestmark = pytest.mark.usefixtures("no_user_settings")

PAGE = "https://index.test/whl/cu126/demo/"
WHEEL = "demo-1.0-py3-none-any.whl"
HASH = "ab" * 32


def files_on(text, url=PAGE):
    return [file for files in parse_page(text.encode(), url).values() for file in files]


def test_every_attribute_of_an_anchor_is_read():
    [file] = files_on(
        f'<a href="https://cdn.test/whl/cu126/demo-1.0%2Bcu126-cp312-cp312-win_amd64.whl'
        f'#sha256={HASH.upper()}" '
        'data-dist-info-metadata="sha256=00" data-requires-python="&gt;=3.9" data-yanked="" data-size="7" '
        'data-upload-time="2026-01-02T03:04:05Z">any text</a><br/>'
    )
    assert file == DistFile(
        "demo-1.0+cu126-cp312-cp312-win_amd64.whl",
        "https://cdn.test/whl/cu126/demo-1.0%2Bcu126-cp312-cp312-win_amd64.whl",
        "1.0+cu126",
        HASH,
        7,
        "2026-01-02T03:04:05Z",
        ">=3.9",
        yanked=True,
        has_metadata=True,
    )


@pytest.mark.parametrize(
    ("anchor", "url"),
    [
        (f'<a href="{WHEEL}">', f"{PAGE}{WHEEL}"),
        (f'<a href="../{WHEEL}">', f"https://index.test/whl/cu126/{WHEEL}"),
        (f'<a href="/whl/{WHEEL}#md5=00">', f"https://index.test/whl/{WHEEL}"),
        (f'<a href="//cdn.test/{WHEEL}">', f"https://cdn.test/{WHEEL}"),
        (f"<A\nHREF='{WHEEL}'>", f"{PAGE}{WHEEL}"),
        (f"<a class=x href={WHEEL}>", f"{PAGE}{WHEEL}"),
        (f'<a data-requires-python=">=3,<4" href = " {WHEEL} ">', f"{PAGE}{WHEEL}"),
        (f'<a href="{WHEEL}?a=1/2&amp;b=2">', f"{PAGE}{WHEEL}?a=1/2&b=2"),
        (f'<base href="https://cdn.test/x/"><a href="{WHEEL}">', f"https://cdn.test/x/{WHEEL}"),
        ('<a href="demo-1.0&#43;cpu-py3-none-any.whl">', f"{PAGE}demo-1.0+cpu-py3-none-any.whl"),
        (f'<a href="a b\x1b&quot;/{WHEEL}">', f"{PAGE}a%20b%1B%22/{WHEEL}"),
        (f'<!-- <a href="old-1.0.zip"> --><a href="{WHEEL}">', f"{PAGE}{WHEEL}"),
    ],
)
def test_links_are_joined_to_the_page(anchor, url):
    assert [file.url for file in files_on(anchor)] == [url]


@pytest.mark.parametrize(
    ("filename", "identity"),
    [
        ("torch-2.10.0-2-cp312-none-macosx_11_0_arm64.whl", ("torch", "2.10.0")),
        ("Flash_Attn-2.7+cu12abiFALSE-cp311-cp311-linux_x86_64.whl", ("flash-attn", "2.7+cu12abiFALSE")),
        ("antlr4-python3-runtime-4.9.3.tar.gz", ("antlr4-python3-runtime", "4.9.3")),
        ("zope.interface-1!5.0.zip", ("zope-interface", "1!5.0")),
        ("demo-latest-py3-none-any.whl", None),
        ("demo-1.0.whl", None),
        ("demo-1.0.exe", None),
        (f"../{WHEEL}", None),
        (f"a\\{WHEEL}", None),
        (f"-{WHEEL}", None),
        (f"{WHEEL}\n", None),
    ],
)
def test_file_names(filename, identity):
    assert name_and_version(filename) == identity


@pytest.mark.parametrize(
    "anchor",
    [
        f'<a href="file:///srv/{WHEEL}">',
        f'<a href="FILE:///srv/{WHEEL}">',
        f'<base href="file:///srv/"><a href="{WHEEL}">',
        f'<a href="ftp://index.test/{WHEEL}">',
        f'<a href="..%2F..%2F{WHEEL}">',
        f'<a href="https://[broken/{WHEEL}">',
        f'<a href="https://index.test:port/{WHEEL}">',
    ],
)
def test_a_remote_page_cannot_name_local_files_or_paths(anchor):
    assert files_on(anchor) == []


def test_a_local_page_may_name_local_files():
    assert files_on(f'<a href="../{WHEEL}">', "file:///srv/demo/index.html")[0].url == f"file:///srv/{WHEEL}"


def test_json_entries_are_checked_like_anchors():
    entries = [
        {"filename": f"../{WHEEL}", "url": WHEEL},
        {"filename": WHEEL, "url": f"file:///srv/{WHEEL}"},
        {
            "filename": WHEEL,
            "url": "/blobs/17",
            "size": "big",
            "hashes": {"sha256": "x --pre"},
            "yanked": "bad",
        },
    ]
    assert files_on(json.dumps({"files": entries})) == [
        DistFile(WHEEL, "https://index.test/blobs/17", "1.0", yanked=True)
    ]


@pytest.mark.parametrize(
    "text",
    ["", "<html><body></body></html>", "<h1>Links for demo</h1>", '<a href="cpu/">cpu</a>', '{"files": []}'],
)
def test_an_empty_index_has_no_files(text):
    assert files_on(text) == []


@pytest.mark.parametrize(
    "text",
    [
        f'<h1>Blocked</h1>{PAGE} is not allowed. <a href="/help">Help</a>',
        '<html><meta http-equiv="refresh" content="0; url=/login"></html>',
        '<div id="root"></div><script src="/login.js"></script>',
        f'<base href="/{"x" * MAX_BASE}/"><a href="{WHEEL}">',
        '{"error": "sign in"}',
        '{"files": [',
        '{"meta": {"api-version": "2.0"}, "files": []}',
    ],
)
def test_other_pages_are_not_taken_for_empty_indexes(text):
    with pytest.raises(NotAnIndexError):
        files_on(text)


def test_only_the_first_base_counts():
    [file] = files_on(f'<base target="x"><base href="/first/"><base href="second/"><a href="{WHEEL}">')
    assert file.url == f"https://index.test/first/{WHEEL}"


PIECES = [
    "..",
    "/",
    "//",
    "%2F",
    "file:",
    "https:",
    "h.test",
    "@",
    ":",
    "?",
    "#",
    " ",
    "\n",
    "[",
    "\\",
    WHEEL,
]


@settings(max_examples=300)
@given(st.lists(st.sampled_from(PIECES), max_size=7).map("".join))
def test_whatever_the_link_a_file_has_a_plain_name_and_a_web_address(href):
    for file in files_on(f'<h1>Links for demo</h1><a href="{href}{WHEEL}">'):
        assert urlsplit(file.url).scheme in ("http", "https")
        assert urlsplit(file.url).hostname
        assert not set(file.filename) & set("/\\:")
        assert file.url.split() == [file.url]


@pytest.mark.parametrize(
    "base", ["https://host.test/a/simple/p/", "http://host.test:81/p/?page=2", "https://host.test"]
)
@pytest.mark.parametrize(
    "folder",
    [
        "/files/ab/",
        "../../files/ab/",
        "../../../../../ab/",
        "//cdn.test/ab/",
        "https://cdn.test/ab/",
        "/a/../b/",
    ],
)
def test_a_link_leads_where_a_browser_would_go(base, folder):
    link = f"{folder}p-1.0.tar.gz"
    (file,) = parse_page(f'<a href="{link}">p</a>'.encode(), base)["p"]
    assert file.url == urljoin(base, link)


USUAL_ATTRIBUTES = [
    'data-upload-time="2024-07-24T23:17:46Z"',
    'data-requires-python="&gt;=3.9"',
    'data-requires-python=""',
    'data-core-metadata="false"',
    'data-core-metadata=""',
    f'data-core-metadata="sha256={HASH}"',
    'data-dist-info-metadata="false"',
    'data-dist-info-metadata="true"',
]


@settings(max_examples=200)
@given(
    st.sampled_from([WHEEL, f" /{WHEEL}?a=1&amp;b=2 "]),
    st.lists(st.sampled_from(USUAL_ATTRIBUTES), max_size=4),
)
def test_an_anchor_reads_the_same_however_it_is_quoted(href, attributes):
    anchor = " ".join([f'<a href="{href}"', *attributes]) + ">"
    (file,) = files_on(anchor)
    assert [file] == files_on(anchor.replace('"', "'"))
