"""Formats text for display: escaping, redacting, quoting and listing."""

import os
import re
import shlex
from collections.abc import Iterable

_VARIABLE = r"\$\{\w+\}"
_URL_CREDENTIALS = re.compile(
    rf"(?<=://)(?!git@|(?:[^/@:\s]*:)?{_VARIABLE}(?::|:x-oauth-basic)?@[^@/\s]*(?:[/\s]|$))"
    # A password may have a space or a slash that nobody escaped.
    r"(?:[^/\s]*@|[^/\s:@\[]+:(?:[^/@\n]{1,200}|(?!\d*/|\$\{)[^\s@]{1,200})(?<!\s)@(?=[\w\[]))"
)
_URL_SECRET_PARAMETER = re.compile(
    r"(?i)([?&][\w-]*(?:token|signature|secret|password|credential|key|sig|auth)=)"
    rf"(?!{_VARIABLE}(?![^&#\s'\"`]))[^&#\s'\"`]+"
)


def printable(text: str) -> str:
    """Return `text` on one line, with control characters and terminal escapes spelled out."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def redact(text: str) -> str:
    """Return `text` without the user name, password or token of any URL in it. A `${VARIABLE}` stays."""
    return _URL_SECRET_PARAMETER.sub(r"\1***", _URL_CREDENTIALS.sub("", text))


def redact_argument(argument: str) -> str:
    """Redact one word of a command line, where a space does not end a URL."""
    return redact(re.sub(r"(?<=://)(?!git@)[^/]*@", "", argument))


def quote_argument(argument: str) -> str:
    """Quote one word of a command that people will paste into a shell."""
    if re.fullmatch(r"[\w@%+:,./-]+", argument, re.ASCII):
        return argument
    # Double quotes mean the same in sh, csh, fish, cmd and PowerShell as long as none of these is inside.
    if not re.search(r"[\"$`!\\%\n]", argument) or (os.name == "nt" and '"' not in argument):
        return f'"{argument}"'
    return shlex.quote(argument)


def command_line(arguments: Iterable[object]) -> str:
    return " ".join(quote_argument(str(argument)) for argument in arguments)


def listing(items: Iterable[object], conjunction: str = "and") -> str:
    """Join items as `a`, `a and b`, or `a, b and c`."""
    words = [str(item) for item in items]
    return "".join(words) if len(words) < 2 else f"{', '.join(words[:-1])} {conjunction} {words[-1]}"


def plural(count: int, noun: str) -> str:
    """Return `1 package` or `2 packages`."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
