"""Completing the ordinary packages with `uv pip compile`."""

from __future__ import annotations

import json
import sys
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path

from gpuenv.base import cache
from gpuenv.base.errors import GpuenvError, NetworkError, ToolError
from gpuenv.base.text import redact
from gpuenv.base.urls import is_local
from gpuenv.index.client import IndexClient
from gpuenv.index.uv.routing import with_routes
from gpuenv.index.uv.stubs import stub_wheel
from gpuenv.model.restrictions import ALL, Restrictions, constraint_lines
from gpuenv.model.tags import macos_version
from gpuenv.model.target_python import TargetPython
from gpuenv.model.tree import Compiled, CompileInput
from gpuenv.net.faults import TRUST_AUTHORITY
from gpuenv.settings.model import PackageIndex, routes_for
from gpuenv.settings.tools import run_uv, uv_platform
from gpuenv.settings.uv_output import (
    UV_LOG,
    Fault,
    UvFailure,
    missing_extras,
    read_tree,
    read_warnings,
)

RESULT_MAX_AGE_SECONDS = 600


class Uv:
    def __init__(self, client: IndexClient) -> None:
        self.client = client
        self._answers: dict[str, list[str]] = {}

    def compile(self, job: CompileInput, target_python: TargetPython) -> Compiled:
        """Return the tree that uv chooses, and its warnings."""
        settings = self.client.settings
        platform = uv_platform(target_python.platform, target_python.glibc)
        options = ["--python-version", target_python.version.full, "--python-platform", platform]
        if job.hashes:
            options.append("--generate-hashes")
        job = replace(job, options=(*options, *job.options))
        routes = routes_for(settings, target_python)
        facts = {**vars(job), "binding": sorted(job.binding)}
        key = json.dumps([facts, asdict(settings)], sort_keys=True)
        # What is on this disk, or behind a git branch, can change at any moment.
        places = [*settings.find_links, *settings.extra_index_urls, settings.index_url or ""]
        places += [route.page for route in routes.values()]
        lasting = not any(map(is_local, places)) and not any("://" in line for line in job.requirements)
        if key not in self._answers:
            kept = cache.load("resolutions", redact(key), RESULT_MAX_AGE_SECONDS) if lasting else None
            self._answers[key] = kept if kept and isinstance(kept, list) else self._run(job, routes)
            if lasting and self._answers[key] is not kept and not self.client.degraded_fetches:
                cache.store("resolutions", redact(key), self._answers[key])
        output, *warnings = self._answers[key]
        return Compiled(read_tree(output, job.stubs), tuple(warnings), missing_extras(warnings))

    def _restrictions(self, job: CompileInput) -> Restrictions:
        """Return the restrictions for one job. uv checks no hash before it runs a source for its metadata."""
        restrictions = self.client.settings.restrictions
        if setting := restrictions.hashes_required_by:
            no_binary = {name: by for name, by in restrictions.no_binary.items() if name in job.buildable}
            restrictions = replace(restrictions, only_binary={ALL: setting}, no_binary=no_binary)
        return restrictions.with_formats(wheels=job.stubs, settings=job.buildable)

    def _run(
        self, job: CompileInput, routes: Mapping[str, PackageIndex], *, cached_stubs: bool = True
    ) -> list[str]:
        import tempfile

        from gpuenv.index.uv.recheck import look_for_drips, recheck_missing

        with tempfile.TemporaryDirectory(prefix="gpuenv-") as folder:
            wheels = {
                name: stub_wheel(name, *stub, Path(folder), cached=cached_stubs)
                for name, stub in job.stubs.items()
            }
            stubs = {name: f"{name} @ {wheel.as_uri()}" for name, wheel in wheels.items()}
            routed = [route for name, route in routes.items() if name not in stubs]
            settings, namesakes = with_routes(self.client, routed, Path(folder, "index"))
            settings = replace(settings, restrictions=self._restrictions(job))
            inputs = {
                "--overrides": [line for name, line in stubs.items() if name not in job.binding],
                "--constraints": [*job.constraints, *namesakes, *(stubs[name] for name in job.binding)],
                # An isolated build would download the newest torch; failing at once shows who needs it.
                "--build-constraints": [
                    "torch<0",
                    *constraint_lines(settings.restrictions.build_constraints),
                ],
                "--output-file": [f"{name}=={version}" for name, version in job.preferred.items()],
            }
            arguments = ["pip", "compile", "-", "--python", sys.executable, *job.options]
            arguments += ["--no-header", "--no-strip-extras", "--no-sources", "--no-progress"]
            for option, lines in inputs.items():
                # Relative names, since uv splits these options' values at spaces.
                Path(folder, f"{option[2:]}.txt").write_text("\n".join([*lines, ""]), encoding="utf-8")
                arguments += [option, f"{option[2:]}.txt"]
            self.client.reporter.detail(f"uv resolves {', '.join(job.requirements)}")
            environment = {"MACOSX_DEPLOYMENT_TARGET": ".".join(map(str, macos_version())), "UV_NO_WRAP": "1"}
            done = run_uv(
                arguments,
                settings,
                stdin="\n".join(job.requirements),
                cwd=folder,
                environment=environment | UV_LOG,
                watch=lambda log: look_for_drips(self.client, log),
            )
            if done.returncode and cached_stubs and not all(map(Path.exists, wheels.values())):
                return self._run(job, routes, cached_stubs=False)  # the cache was cleared meanwhile
        chosen = [name for name, node in read_tree(done.stdout, job.stubs).items() if node.version]
        recheck_missing(self.client, done.stderr, chosen, routes)
        if done.returncode:
            indexes = (*settings.extra_index_urls, *filter(None, [settings.index_url]))
            raise _error(UvFailure(done.stderr), blind=settings.offline and not all(map(is_local, indexes)))
        return [done.stdout, *read_warnings(done.stderr)]


def _error(failure: UvFailure, *, blind: bool) -> GpuenvError:
    """Return the failure itself if other releases may help, else the error to stop with.

    `blind`: uv saw only its cache, so what it calls missing may well exist.
    """
    first, faults = failure.message, failure.faults
    if failure.unbuildable:
        return failure
    if Fault.DISK_FULL in faults:
        hint = "free some space there: `uv cache clean` empties uv's cache, and UV_CACHE_DIR moves it"
        return ToolError("uv ran out of disk space", details=[first, *failure.details], hints=[hint])
    if Fault.NETWORK in faults or (blind and Fault.NOT_FOUND in faults):
        hint = "check the network and the index settings; with `--offline`, only the cache is used"
        return NetworkError(
            "uv could not reach what the other packages need",
            details=[first, *failure.details],
            hints=[TRUST_AUTHORITY if Fault.CERTIFICATE in faults else hint],
        )
    if faults & {Fault.NO_SOLUTION, Fault.BUILD_FORBIDDEN}:
        return failure
    if Fault.DAMAGED_CACHE in faults:
        return ToolError("uv's cache is damaged", details=[first], hints=["run `uv cache clean`"])
    if Fault.BUILD_FAILED in faults:
        hints = ["a source package failed to build: pin a release that has a wheel for this Python"]
    else:
        hints = ["run again with `-v` to see what uv was asked"]
    return ToolError(
        f"uv could not resolve the other packages: {first}", details=failure.details, hints=hints
    )
