"""Wheels made from an environment's installed packages, for a machine that can reach no index."""

import csv
import io
import os
import zipfile
from concurrent.futures import ThreadPoolExecutor
from email.parser import HeaderParser

from gpuenv.environment.dependencies import closure

_ADDED_BY_INSTALLERS = ("INSTALLER", "REQUESTED", "RECORD", "direct_url.json", "uv_cache.json")


def _wheel_name(installed):
    tags = HeaderParser().parsestr((installed.info / "WHEEL").read_text()).get_all("Tag")
    parts = (".".join(dict.fromkeys(part)) for part in zip(*(tag.split("-") for tag in tags), strict=True))
    return "-".join([installed.name.replace("-", "_"), installed.version, *parts]) + ".whl"


def _repack(installed, folder):
    """Uncompressed, and without scripts and other files outside site-packages."""
    info = installed.info.name
    left_out = {f"{info}/{name}" for name in _ADDED_BY_INSTALLERS}
    rows = [
        row
        for row in csv.reader((installed.info / "RECORD").read_text().splitlines())
        if not row[0].startswith("..") and not row[0].endswith(".pyc") and row[0] not in left_out
        if (installed.root / row[0]).is_file()
    ]
    record = io.StringIO()
    csv.writer(record).writerows([*rows, [f"{info}/RECORD", "", ""]])
    with zipfile.ZipFile(folder / _wheel_name(installed), "w", strict_timestamps=False) as archive:
        for row in rows:
            archive.write(installed.root / row[0], row[0])
        archive.writestr(f"{info}/RECORD", record.getvalue())


def repack(env, names, folder):
    """A wheel in `folder` for each of `names` and for everything that they need."""
    installed = env.distributions()
    wanted = set(names).union(*(closure(installed[name], installed, env) for name in names))
    folder.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda name: _repack(installed[name], folder), wanted & installed.keys()))
