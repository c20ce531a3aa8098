"""Completing the ordinary packages with `uv pip compile`."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path

from packaging.utils import canonicalize_name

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
from gpuenv.model.tree import CompileInput, Node, Tree, UvFailure, UvWarning
from gpuenv.net.faults import TRUST_AUTHORITY
from gpuenv.settings.model import PackageIndex, routes_for
from gpuenv.settings.tools import run_uv, uv_platform

RESULT_MAX_AGE_SECONDS = 600
_WORTH_TELLING = re.compile(
    r"^warning: (?!.*\.whl` does not have)(.*(?:yanked|does not have an extra).*)", re.MULTILINE
)
_FORBIDDEN = re.compile(
    r"Building source distributions (for \S+ )?is disabled|Using pre-built wheels is disabled"
)
_MISSING = re.compile(r"no versions? of|was not found|needs to be downloaded")
_DISK_FULL = re.compile(r"No space left on device|[Qq]uota exceeded|not enough space on the disk")
_NETWORK_TROUBLE = re.compile(
    r"Failed to fetch|error sending request|Request failed|could not be queried|Git operation failed"
    r"|network was disabled|Network connectivity is disabled"
)


class Uv:
    def __init__(self, client: IndexClient) -> None:
        self.client = client
        self._answers: dict[str, list[str]] = {}

    def compile(self, job: CompileInput, target_python: TargetPython) -> tuple[Tree, list[str]]:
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
        return _parse(output, job), list(map(UvWarning, warnings))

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

        from gpuenv.index.uv.recheck import UV_LOG, look_for_drips, recheck_missing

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
        chosen = re.findall(r"(?m)^([\w.-]+)(?:\[[^]]*\])?==", done.stdout)
        recheck_missing(self.client, done.stderr, chosen, routes)
        if done.returncode:
            indexes = (*settings.extra_index_urls, *filter(None, [settings.index_url]))
            raise _failure(
                done.stderr, done.returncode, blind=settings.offline and not all(map(is_local, indexes))
            )
        return [done.stdout, *_WORTH_TELLING.findall(done.stderr)]


def _failure(stderr: str, code: int, *, blind: bool) -> GpuenvError:
    """`blind`: uv saw only its cache, so what it calls missing may well exist."""
    stderr = re.sub(r"(?m)^(DEBUG|INFO|WARN) .*", "", stderr)
    lines = [line.strip() for line in stderr.splitlines() if line.strip()]
    start = next((number for number, line in enumerate(lines) if line.startswith("error:")), 0)
    first, *rest = (
        re.sub(r"^(error|cause): ", "", line) for line in lines[start:] or [f"uv exited with {code}"]
    )
    details = [line for line in rest if not line.startswith("hint:")]
    failure = UvFailure(
        first, details=details if len(details) <= 24 else [*details[:8], "...", *details[-15:]]
    )
    if failure.unbuildable:
        return failure
    if _DISK_FULL.search(stderr):
        hint = "free some space there: `uv cache clean` empties uv's cache, and UV_CACHE_DIR moves it"
        return ToolError("uv ran out of disk space", details=[first, *failure.details], hints=[hint])
    if _NETWORK_TROUBLE.search(stderr) or (blind and _MISSING.search(stderr)):
        hint = "check the network and the index settings; with `--offline`, only the cache is used"
        return NetworkError(
            "uv could not reach what the other packages need",
            details=[first, *failure.details],
            hints=[TRUST_AUTHORITY if "invalid peer certificate" in stderr else hint],
        )
    if first.startswith("No solution found") or _FORBIDDEN.search(stderr):
        return failure
    if "deserialize cache entry" in stderr:
        return ToolError("uv's cache is damaged", details=[first], hints=["run `uv cache clean`"])
    if re.search(r"Failed to (?:download and )?build|The build backend returned", stderr):
        hints = ["a source package failed to build: pin a release that has a wheel for this Python"]
    else:
        hints = ["run again with `-v` to see what uv was asked"]
    return ToolError(
        f"uv could not resolve the other packages: {first}", details=failure.details, hints=hints
    )


def _parse(output: str, job: CompileInput) -> Tree:
    tree: Tree = {}
    for block in re.split(r"\n(?=\S)", output.replace("\\\n", " ").strip()):
        pin, _, comments = block.partition("\n")
        match = re.match(r"([\w.-]+)(?:\[([^]]*)\])?(?:==(\S+)| @ (\S+))", pin)
        if not match:
            continue
        name, location = canonicalize_name(match[1]), None
        if match[4] and name not in job.stubs:
            from gpuenv.model.requirements import parse_requirement

            location = parse_requirement(f"{name} @ {match[4]}").location
        parents = re.findall(
            r"^\s*#\s+(?:via )?(?!via$)([a-z0-9][\w.-]*)\s*(?:\(.*\))?$", comments, re.MULTILINE
        )
        extras = tuple(filter(None, re.split(r",\s*", match[2] or "")))
        hashes = tuple(re.findall(r"--hash=(sha256:\w+)", pin))
        if earlier := tree.get(name):  # uv prints a line for each set of extras whose markers differ
            extras, parents = tuple(sorted({*earlier.extras, *extras})), sorted({*earlier.parents, *parents})
        tree[name] = Node(match[3] or "", location, extras, hashes, tuple(parents))
    return tree
