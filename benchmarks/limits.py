"""Includes and machines at the usual size and at ten times that, and refusals of input past each limit.

`formats` and `net` have the growth with the size of a file and of an index page.
"""

import gzip
import json
import statistics
import tempfile
from functools import partial
from pathlib import Path

from benchmarks._harness import GPUENV, PYTHON, Run, environment, print_table, timed
from benchmarks.fleet import FORMS, fleet_text
from benchmarks.formats import measure
from benchmarks.net import torch_like_page
from gpuenv.base.files import MAX_INPUT_BYTES
from gpuenv.formats.read.collector import MAX_REQUIREMENTS
from gpuenv.formats.read.inputs import MAX_FILES, MAX_INCLUDE_DEPTH, read_inputs
from gpuenv.hardware.description import MAX_MACHINES
from gpuenv.index.pages import MAX_PAGE_BYTES
from tests.support.servers import serve

RUNS = 5
LINES_PER_FILE = 10
USUAL_DEPTH, USUAL_FILES, USUAL_MACHINES = 3, 100, 10_000
LOCK = ("lock", "--gpu", "A100", "--python-version", PYTHON)


def includes(folder, count, *, nested):
    """The first of `count` files. Each includes the next, or else the first includes all the others."""
    folder = Path(tempfile.mkdtemp(dir=folder))
    for number in range(count):
        others = range(number + 1, count)
        lines = [f"-r {other}.txt" for other in (others[:1] if nested else () if number else others)]
        lines += [f"package-{number}-{line}==1.0" for line in range(LINES_PER_FILE)]
        (folder / f"{number}.txt").write_text("\n".join(lines))
    return folder / "0.txt"


def saved(folder, text):
    (folder / "input").write_text(text)
    return folder / "input"


def median_run(words, folder, exit_code=0):
    """Each run has an empty cache."""
    runs = [
        timed([GPUENV, *words], environment(Path(tempfile.mkdtemp(dir=folder))), exit_code=exit_code)
        for _ in range(RUNS)
    ]
    return Run(statistics.median(r.seconds for r in runs), max(r.peak_mb for r in runs), runs[0].output)


def include_rows(folder):
    for unit, usual, nested in (("levels", USUAL_DEPTH, True), ("files", USUAL_FILES, False)):
        jobs = (partial(read_inputs, files=[includes(folder, n, nested=nested)]) for n in (usual, 10 * usual))
        yield f"{usual} {unit}", *(", ".join(measure(job)) for job in jobs)


def machine_rows(folder):
    for form in FORMS:
        one, usual, large = (
            median_run(["detect", "--machine", saved(folder, fleet_text(form, count))], folder)
            for count in (1, USUAL_MACHINES, 10 * USUAL_MACHINES)
        )
        cells = (f"{run.seconds:.2f}, {run.peak_mb:.0f}" for run in (one, usual, large))
        yield form, *cells, f"{(large.peak_mb - one.peak_mb) / (usual.peak_mb - one.peak_mb):.1f}"


def past_the_limits(folder, server):
    """What is wrong, the command, its exit code, and how its error must name the limit."""
    read = [*LOCK, "--offline", "-r"]
    megabytes = f"{MAX_INPUT_BYTES // 2**20} MiB"
    large = saved(folder, "# a comment\n" * (MAX_INPUT_BYTES // 12 + 1))
    yield f"a requirements file over {megabytes}", [*read, large], 2, megabytes
    yield f"a machine file over {megabytes}", ["detect", "--machine", large], 2, megabytes
    many = saved(folder, "".join(f"package-{number}==1.0\n" for number in range(MAX_REQUIREMENTS + 1)))
    yield f"{MAX_REQUIREMENTS + 1:,} requirements", [*read, many], 2, "requirements than the limit"
    deep = includes(folder, MAX_INCLUDE_DEPTH + 1, nested=True)
    yield f"{MAX_INCLUDE_DEPTH + 1} levels of includes", [*read, deep], 2, f"{MAX_INCLUDE_DEPTH} levels"
    wide = includes(folder, MAX_FILES + 1, nested=False)
    yield f"{MAX_FILES + 1:,} included files", [*read, wide], 2, f"{MAX_FILES} files"

    too_many = "machines than the limit"
    for form in FORMS:
        fleet = saved(folder, fleet_text(form, MAX_MACHINES + 1))
        yield f"{MAX_MACHINES + 1:,} machines in {form}", ["detect", "--machine", fleet], 2, too_many
    fleet = saved(folder, "host,gpu\nnode[1-999999999],A100\n")
    yield "a range of 999,999,999 machines", ["detect", "--machine", fleet], 2, too_many

    links = torch_like_page(100)
    page = links * (MAX_PAGE_BYTES // len(links) + 1)
    ask = [*LOCK, "torch", "--index-url", server.index_url]
    what = f"an index page over {MAX_PAGE_BYTES // 2**20} MiB"
    server.add("/simple/torch/", page, Content_Type="text/html")
    yield what, ask, 3, "larger than the limit"
    server.add("/simple/torch/", gzip.compress(page, 1), Content_Type="text/html", Content_Encoding="gzip")
    yield f"{what} once decompressed", ask, 3, "larger than the limit"


def refusal_rows(folder):
    with serve() as server:
        for what, words, exit_code, limit in past_the_limits(folder, server):
            run = median_run([*words, "--json"], folder, exit_code)
            if limit not in (message := json.loads(run.output)["error"]["message"]):
                raise RuntimeError(f"{what} was refused for another reason: {message}")
            yield what, f"{run.seconds:.2f}", f"{run.peak_mb:.0f}"


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        heading = f"includes of {LINES_PER_FILE} requirements each", "ms, MB", "ten times as many"
        print_table(heading, list(include_rows(folder)))
        print(f"Whole commands, with their start-up: medians of {RUNS} runs.\n")
        counts = "1 machine: seconds, peak MB", f"{USUAL_MACHINES:,}", f"{10 * USUAL_MACHINES:,}"
        print_table(("`detect`", *counts, "growth of the memory above 1's"), list(machine_rows(folder)))
        print_table(("refused", "seconds", "peak MB"), list(refusal_rows(folder)))
