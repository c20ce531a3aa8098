"""Reading a distribution's METADATA or PKG-INFO."""

import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from packaging.metadata import RawMetadata


def parse_fields(text: str) -> "RawMetadata":
    """Return the fields of core metadata, each on one line. The long description is skipped, for speed."""
    from packaging.metadata import parse_email

    headers = text.replace("\r\n", "\n").partition("\n\n")[0]
    return parse_email(re.sub(r"\n[ \t]", " ", headers))[0]
