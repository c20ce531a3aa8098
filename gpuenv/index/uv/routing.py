"""Making uv take a package only from the index that the project sends it to.

uv reads `[tool.uv.sources]` only for a project's direct dependencies, and gpuenv hands it plain
requirements. So the package's files are listed in a small local index that uv asks first.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from packaging.version import Version

from gpuenv.index.client import IndexClient
from gpuenv.model.links import DistFile
from gpuenv.settings.model import IndexSettings, PackageIndex


def with_routes(
    client: IndexClient, routes: Sequence[PackageIndex], folder: Path
) -> tuple[IndexSettings, list[str]]:
    """Write the local index into `folder`; return uv's sources, and constraints that shut out namesakes."""
    settings = client.settings
    if not routes:
        return settings, []
    is_merged = bool(settings.extra_index_urls) and not settings.first_index
    listings = [client.submit(client.routed_files, route) for route in routes]
    constraints = []
    for route, listing in zip(routes, listings, strict=True):
        files = listing.result()
        (folder / route.name).mkdir(parents=True)
        (folder / route.name / "index.html").write_text("\n".join(map(_anchor, files)), encoding="utf-8")
        # uv adds what find-links have to any index's files, and under pip's rule what other indexes have.
        rivals = [file for url in settings.find_links for file in client.page(url, route.name) or []]
        if is_merged:
            rivals += client.search(route.name)
        own = {Version(file.version) for file in files}
        own |= {Version(version.public) for version in own}
        constraints += [f"{route.name}!={v}" for v in sorted({Version(f.version) for f in rivals} - own)]
    if settings.index_url is None:
        return replace(settings, index_url=folder.as_uri()), constraints
    extras = (folder.as_uri(), *settings.extra_index_urls)
    return replace(settings, extra_index_urls=extras, first_index=not is_merged), constraints


def _anchor(file: DistFile) -> str:
    from html import escape

    metadata = f"sha256={file.metadata_sha256}" if file.metadata_sha256 else "true"
    attributes = {
        "href": f"{file.url}#sha256={file.sha256}" if file.sha256 else file.url,
        "data-requires-python": file.requires_python,
        "data-upload-time": file.upload_time,
        "data-core-metadata": metadata if file.has_metadata else None,
        "data-yanked": "yanked" if file.yanked else None,
    }
    inside = " ".join(f'{name}="{escape(value)}"' for name, value in attributes.items() if value)
    return f"<a {inside}>{file.filename}</a>"
