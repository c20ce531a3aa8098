"""Wheels that the user names directly."""

from urllib.parse import unquote

from gpuenv.base.errors import InputError
from gpuenv.base.text import redact
from gpuenv.model.links import DistFile, WheelName
from gpuenv.model.request import Location


def file_at(location: Location, name: str) -> DistFile:
    """Return the wheel at a location; raise `InputError` if something else is there."""
    filename = unquote(location.url.partition("?")[0].rpartition("/")[2])
    try:
        return DistFile(filename, location.url, WheelName.parse(filename).version, location.sha256)
    except ValueError as error:
        raise InputError(
            f"gpuenv takes {name} only as a wheel, and {redact(location.url)} is not one",
            hints=[f"ask for a release, as in `{name}` or `{name}==VERSION`, or give a wheel's path or URL"],
        ) from error


def location_of(file: DistFile) -> Location:
    return Location("wheel" if file.is_wheel else "sdist", file.url, sha256=file.sha256)
