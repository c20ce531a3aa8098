"""Gathers the evidence on an installed environment: RECORDs, readelf, cuobjdump, imports and the loader."""

import csv
import json
import os
import re
import subprocess
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

from benchmarks.environments.cases import PYTHON
from benchmarks.environments.store import Store, digest

IMPORT_SECONDS = 600
_SITE = f"lib/python{PYTHON}/site-packages"
_LIBRARY = re.compile(r"\.so(\.\d+)*$")
_OPENED = re.compile(rb"lib(?:cublas|cudnn|cudart)\.so\.\d+")
# NVIDIA's libraries take minutes to list. These two are what every framework calls first.
_NVIDIA_SAMPLE = re.compile(r"/lib(cublas|cudnn_ops|cudnn_ops_infer)\.so\.\d+$")
# No network, and no CUDA toolkit to lend its libraries. Each venv is seen at one path, to share bytecode.
_ISOLATED = [
    *("unshare", "--map-root-user", "--net", "--mount", "--pid", "--mount-proc", "--kill-child", "sh", "-c"),
    'for d in /usr/local/cuda*; do [ ! -d "$d" ] || mount -t tmpfs none "$d" || exit; done; '
    'mount --bind "$1" "$2" && shift 2 && "$@"',
    "sh",
]


def normalize(name):
    return re.sub(r"[-_.]+", "-", name).lower()


def _output(*command):
    return subprocess.run(command, capture_output=True, text=True, errors="replace").stdout


def _ptx_version(cuobjdump, path):
    command = [cuobjdump, "--dump-ptx", path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        found = next((line for line in process.stdout if line.startswith(b".version")), b"")
        process.kill()
    return [int(number) for number in re.findall(rb"\d+", found)]


def read_library(cuobjdump, path):
    """Returns a library's kernels and what it links and opens; nothing if it has no GPU code."""
    headers = _output("readelf", "--wide", "--sections", "--dynamic", path)
    if "nv_fatbin" not in headers and "nv_relfatbin" not in headers:
        return {}
    command = [cuobjdump, "--list-elf", "--list-ptx", path]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{path.name}: {done.stderr.strip()}")
    listing = done.stdout
    ptx = Counter(re.findall(r"\.sm_(\w+)\.ptx$", listing, re.MULTILINE))
    offset, size = re.search(r" \.rodata +\w+ +\w+ (\w+) (\w+)", headers).groups()
    with open(path, "rb") as file:
        file.seek(int(offset, 16))
        opens = {name.decode() for name in _OPENED.findall(file.read(int(size, 16)))}
    symbols = _output("readelf", "--wide", "--dyn-syms", path)
    return {
        "cubins": Counter(re.findall(r"\.sm_(\w+)\.cubin$", listing, re.MULTILINE)),
        "ptx": ptx,
        "ptx_version": _ptx_version(cuobjdump, path) if ptx else [],
        "links": re.findall(r"\(NEEDED\).*\[(.*)\]", headers),
        "opens": sorted(opens),
        "run_path": ":".join(re.findall(r"\(R(?:UN)?PATH\).*\[(.*)\]", headers)).split(":"),
        "driver_calls": re.findall(r" UND (cu[A-Z]\w+)", symbols),
    }


def _recorded_libraries(site):
    """Returns the version of each package, and the hash and size that each library's owners recorded."""
    versions, owners = {}, defaultdict(dict)
    for record in site.glob("*.dist-info/RECORD"):
        name, version = record.parent.stem.split("-", 1)
        versions[normalize(name)] = version
        for path, checksum, size in csv.reader(record.read_text().splitlines()):
            if _LIBRARY.search(path) and checksum:
                owners[path][normalize(name)] = checksum, int(size)
    return versions, owners


def has_loader_errors(evidence):
    failed = any(load["error"] or load["missing"] for load in evidence["loads"].values())
    return failed or ".so" in evidence["traceback"]


def _stand_in_driver(folder, libraries):
    """Builds a libcuda.so.1 whose functions answer "no device", so that what links the driver can load."""
    calls = {call for library in libraries for call in library["driver_calls"]}
    source = "".join(f"int {call}(void) {{ return 100; }}\n" for call in calls)
    command = ["cc", "-shared", "-xc", "-", "-Wl,-soname,libcuda.so.1", "-o", folder / "driver.so"]
    subprocess.run(command, input=source, text=True, check=True)
    return str(folder / "driver.so")


class Examiner:
    def __init__(self, cache, cuobjdump):
        self._cache, self._cuobjdump = cache, cuobjdump
        self._libraries = Store(cache / "libraries")

    def _gpu_libraries(self, site, owners):
        found = {}
        for path, records in owners.items():
            for package, (checksum, size) in records.items():
                if package.startswith("nvidia-") and not _NVIDIA_SAMPLE.search(path):
                    continue
                if not (site / path).exists() or (site / path).stat().st_size != size:
                    continue  # overwritten
                facts = self._libraries.get(checksum)
                if facts is None:
                    facts = self._libraries.put(checksum, read_library(self._cuobjdump, site / path))
                if facts:
                    found[path] = {"package": package, **facts}
        return found

    def _probe(self, venv, code, libraries, variables, torch):
        seen = self._cache / "venv"
        seen.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory() as home:
            job = {
                "code": code,
                "site": str(seen / _SITE),
                "driver": _stand_in_driver(Path(home), libraries.values()),
                "libraries": {path: (facts["opens"], facts["run_path"]) for path, facts in libraries.items()},
            }
            path = Path(home, "job.json")
            path.write_text(json.dumps(job))
            env = {
                "HOME": home,
                "PATH": f"{seen}/bin:{os.defpath}",
                # Compiling torch's modules takes several times as long as importing them.
                "PYTHONPYCACHEPREFIX": self._cache / "bytecode" / digest(torch),
                **{name: value.replace("$VIRTUAL_ENV", str(seen)) for name, value in variables.items()},
            }
            command = [
                *_ISOLATED,
                venv,
                seen,
                seen / "bin/python",
                "-P",
                Path(__file__).with_name("_probe.py"),
                path,
            ]
            done = subprocess.run(command, env=env, cwd=home, capture_output=True, timeout=IMPORT_SECONDS)
            result = json.loads(path.read_text())
        if "loads" in result:
            return result
        said = done.stderr.decode(errors="replace")
        if done.returncode <= 128:
            raise RuntimeError(f"the probe exited with {done.returncode}: {said[-300:]}")
        return {"error": f"Python died of signal {done.returncode - 128}", "traceback": said, "loads": {}}

    def examine(self, venv, code, variables):
        """Returns the evidence, which holds for any machine."""
        site = venv / _SITE
        versions, owners = _recorded_libraries(site)
        libraries = self._gpu_libraries(site, owners)
        loaded = {path: facts for path, facts in libraries.items() if not _NVIDIA_SAMPLE.search(path)}
        return {
            "versions": versions,
            "overwritten": {path: sorted(by) for path, by in owners.items() if len(set(by.values())) > 1},
            "libraries": libraries,
            **self._probe(venv, code, loaded, variables, versions.get("torch")),
        }
