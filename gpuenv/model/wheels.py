"""Wheels that the user names directly."""

from urllib.parse import unquote

from gpuenv.base.errors import InputError
from gpuenv.base.text import redact
from gpuenv.model.links import DistFile
from gpuenv.model.request import Location


def file_at(location: Location, name: str) -> DistFile:
    filename = unquote(location.url.partition("?")[0].rpartition("/")[2])
    if location.kind != "wheel" or filename.count("-") not in (4, 5):
        raise InputError(
            f"gpuenv takes {name} only as a wheel, and {redact(location.url)} is not one",
            hints=[f"ask for a release, as in `{name}` or `{name}==VERSION`, or give a wheel's path or URL"],
        )
    return DistFile(filename, location.url, filename.split("-")[1], location.sha256)


def location_of(file: DistFile) -> Location:
    return Location("wheel" if file.is_wheel else "sdist", file.url, sha256=file.sha256)
