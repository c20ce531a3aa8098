"""Reading inputs and locks at a large project's size and at ten times that: both must grow linearly."""

import tempfile
import time
import tracemalloc
from functools import partial
from pathlib import Path

from benchmarks._harness import print_table
from gpuenv.formats.read.inputs import read_inputs
from gpuenv.formats.read.lockfile import read_lock
from gpuenv.formats.write.draft import Draft
from gpuenv.formats.write.requirements import requirements_text
from gpuenv.index.client import IndexClient
from gpuenv.model.plan import Package, Plan
from gpuenv.model.target import Machine, Platform, PythonVersion, Target
from gpuenv.settings.model import IndexSettings

SIZES = (300, 3000)
HASHES = tuple(f"sha256:{number:064x}" for number in range(20))


def jobs(folder, count):
    names = [f"package-{number}" for number in range(count)]
    target = Target((Machine(("node",), Platform.LINUX_X86_64),), PythonVersion(3, 12))
    plan = Plan(target, "cpu", tuple(Package(name, "1.0", hashes=HASHES) for name in names))
    write_lock = partial(requirements_text, Draft(plan, IndexClient(IndexSettings()), "gpuenv lock"))
    files = {
        "requirements.txt": "".join(f"{name}==1.0\n" for name in names),
        "pyproject.toml": f"[project]\ndependencies = {[f'{name}>=1' for name in names]}",
        "environment.yml": "dependencies:\n" + "".join(f"- {name}=1.0\n" for name in names),
    }
    for name, text in files.items():
        (folder / name).write_text(text)
        yield f"read {name}", partial(read_inputs, files=[folder / name])
    yield "write a lock, 20 hashes each", write_lock
    (folder / "lock").write_text(write_lock())
    yield "read that lock", partial(read_lock, folder / "lock")


def measure(job):
    """The best of three times in milliseconds, and the peak memory in MB."""
    times = []
    for _ in range(3):
        start = time.perf_counter()
        job()
        times.append(time.perf_counter() - start)
    tracemalloc.start()
    job()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return [f"{min(times) * 1000:.1f}", f"{peak / 1e6:.2f}"]


def main():
    rows = {}
    with tempfile.TemporaryDirectory() as folder:
        for count in SIZES:
            for label, job in jobs(Path(folder), count):
                rows.setdefault(label, [label]).extend(measure(job))
    print_table(
        ["", *(f"{count} packages, {unit}" for count in SIZES for unit in ("ms", "MB"))], rows.values()
    )
