"""uv takes some faults for missing packages and quietly chooses others. Our own client looks again."""

from collections.abc import Collection

from packaging.utils import canonicalize_name

from gpuenv.base.errors import NetworkError
from gpuenv.base.urls import project_page
from gpuenv.index.client import IndexClient
from gpuenv.net.faults import CutShortError, InterceptedError, TimedOutError, TransientError, status_error
from gpuenv.settings.uv_output import read_log


def recheck_missing(
    client: IndexClient, log: str, chosen: Collection[str] = (), routed: Collection[str] = ()
) -> None:
    """Raise, or add to `client.degraded_fetches`, where a fault shaped the outcome of a `uv pip compile`.

    `log` is its standard error under `UV_LOG`, and `chosen` the packages that it took from an index.
    The `routed` ones were listed for uv by our own client, and their names must not go to other indexes.
    """
    settings = client.settings
    if settings.offline:
        return
    chosen = [name for name in chosen if name not in routed]
    logged = read_log(log)
    missing = sorted(logged.without_releases.difference(routed))
    pending = [client.submit(_ask_every_index, client, name) for name in missing]
    pending += [client.submit(_read_release, client, *releases) for releases in logged.unreadable.items()]
    if settings.find_links or (settings.extra_index_urls and not settings.first_index):
        pending += [client.submit(_ask_rivals, client, name) for name in chosen]
    # uv takes the first part of a page for all of it. Under TLS, a connection that breaks is an error to it.
    if any(url and url.startswith("http:") for url in (*settings.extra_index_urls, settings.index_url)):
        pending += [
            client.submit(client.once, ("whole", name), _check_pages, client, name) for name in chosen
        ]
    for future in pending:
        try:
            future.result()
        except CutShortError:
            raise
        except TransientError:  # uv stops at the others itself, so it did not meet them
            continue


def look_for_drips(client: IndexClient, log: str) -> None:
    """Raise if a page that a running uv still waits for times out. uv's own time-out ends only silence."""
    for future in [client.submit(client.refresh, url) for url in read_log(log).awaited_pages]:
        if isinstance(error := future.exception(), TimedOutError):
            raise error


def _check_pages(client: IndexClient, name: str) -> None:
    settings = client.settings
    for index in filter(None, (*settings.extra_index_urls, settings.index_url)):
        if client.has_whole_page(project_page(index, canonicalize_name(name))) and settings.first_index:
            break


def _ask_every_index(client: IndexClient, name: str) -> None:
    """To uv, a 401, a 403 and a sign-in page all mean that the project has no releases."""
    settings = client.settings
    for index in filter(None, (*settings.extra_index_urls, settings.index_url)):
        page = client.refresh(project_page(index, canonicalize_name(name)))
        if settings.first_index and page.status == 200:
            break
        if settings.first_index and page.status == 403 and index != settings.index_url:
            raise status_error(page.url, page.status)


def _ask_rivals(client: IndexClient, name: str) -> None:
    """Where one source fails uv takes another's release. What no other has came from the main index."""
    settings = client.settings
    pages = [
        *(project_page(index, canonicalize_name(name)) for index in settings.extra_index_urls),
        *settings.find_links,
    ]
    if any(client.refresh(page).files(canonicalize_name(name)) for page in pages):
        _ask_every_index(client, name)


def _read_release(client: IndexClient, name: str, versions: list[str]) -> None:
    """A release may be damaged for good, and then an older one is right; a proxy's page is an error."""
    try:
        for wheel in [f for f in client.project(name) if f.is_wheel and f.version == versions[0]][:1]:
            client.metadata(wheel)
    except InterceptedError:
        raise
    except NetworkError as error:
        client.reporter.detail(error.message)
    others = f" and {len(versions) - 1} more of its releases" * (len(versions) > 1)
    client.report_degraded(f"uv passed over {name} {versions[0]}{others}, whose metadata it could not read")
