"""A cold `resolve` of popular requests on three machines, refusals included, beside `uv pip compile`."""

import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks._harness import GPUENV, UV, environment, print_table, print_targets, timed
from benchmarks.environments.cases import MACHINES, UV_OPTIONS, read_requests
from benchmarks.environments.tools import only_pypi

ON_REQUEST = True
MEMORY_LIMIT_MB = 200
SHOWN = 10


def cold(command, variables):
    with tempfile.TemporaryDirectory() as cache:
        return timed(command, environment(Path(cache), **variables), may_refuse=True)


def measure(request, variables):
    """Returns for each machine the request, the GPU, gpuenv's run and uv's."""
    words = request.text.split()
    with tempfile.NamedTemporaryFile("w", suffix=".in") as file:
        print(*words, sep="\n", file=file, flush=True)
        theirs = cold([UV, "pip", "compile", file.name, *UV_OPTIONS], variables)
    ours = [cold([GPUENV, "resolve", *words, *machine.gpuenv_options()], variables) for machine in MACHINES]
    print(f"{request.text}:", *(f"{run.seconds:.1f}" for run in [*ours, theirs]), file=sys.stderr)
    return [(request.text, machine.gpu, run, theirs) for machine, run in zip(MACHINES, ours, strict=True)]


def main():
    requests = [request for request in read_requests() if request.listed_in == "requests"]
    with only_pypi() as variables:
        cases = [case for request in requests for case in measure(request, variables)]
    _, _, our_runs, their_runs = zip(*cases, strict=True)
    (median, slowest, peak), theirs = (
        (
            statistics.median(run.seconds for run in runs),
            max(run.seconds for run in runs),
            max(run.peak_mb for run in runs),
        )
        for runs in (our_runs, their_runs)
    )
    print(f"{len(requests)} requests on {len(MACHINES)} machines, each once with an empty cache.\n")
    rows = [("`gpuenv resolve`", median, slowest, peak), ("`uv pip compile`", *theirs)]
    print_table(
        ("command", "median, seconds", "slowest", "peak MB"),
        ((name, f"{a:.2f}", f"{b:.1f}", f"{mb:.0f}") for name, a, b, mb in rows),
    )
    print_targets(
        [("median to uv's", median / theirs[0], 2.0), ("slowest to uv's slowest", slowest / theirs[1], 10.0)]
    )
    verdict = "met" if peak < MEMORY_LIMIT_MB else "**missed**"
    print(f"gpuenv's peak memory is {peak:.0f} MB; under {MEMORY_LIMIT_MB} MB: {verdict}\n")
    cases.sort(key=lambda case: -case[2].seconds / case[3].seconds)
    print_table(
        ("worst ratios", "GPU", "gpuenv, seconds", "uv", "ratio", "gpuenv's peak MB"),
        (
            (
                f"`{text}`",
                gpu,
                f"{a.seconds:.1f}",
                f"{b.seconds:.1f}",
                f"{a.seconds / b.seconds:.1f}",
                f"{a.peak_mb:.0f}",
            )
            for text, gpu, a, b in cases[:SHOWN]
        ),
    )
