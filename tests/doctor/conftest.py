import json

import pytest

from tests.doctor.sites import Site
from tests.support.environments import make_venv


@pytest.fixture(autouse=True)
def plain_system(monkeypatch, tmp_path, request):
    """Neither this machine's nvcc nor its library path has a say, except on a real GPU."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setenv("CUDA_HOME", str(tmp_path / "no-cuda"))
        monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)


@pytest.fixture
def site(tmp_path):
    return Site(make_venv(tmp_path / "my env"))


class Diagnosis:
    def __init__(self, result):
        self.code, self.err, self.json = result.code, result.err, json.loads(result.out)
        assert "error" not in self.json, result.err
        self.problems, self.warnings = self.json["problems"], self.json["warnings"]
        assert self.code == (1 if self.problems else 0)

    @property
    def found(self):
        return [(problem["code"], problem["package"]) for problem in self.problems]

    @property
    def only(self):
        """The one problem, as one line."""
        (problem,) = self.problems
        return "{code} {package}: {message} => {fix}".format(**problem)


@pytest.fixture
def diagnose(gpuenv):
    def run(python, *arguments, gpu="A100", driver="580", glibc="2.36"):
        target = ["--gpu", gpu, "--platform", "linux-x86_64"] if gpu else []
        target += ["--driver", driver] if gpu not in (None, "none") and driver else []
        target += ["--glibc", glibc] if gpu and glibc else []
        return Diagnosis(gpuenv("doctor", "--json", "--python", python, *target, *arguments))

    return run


@pytest.fixture
def doctor(diagnose, site):
    """Examines `site`, by default for an A100 on driver 580."""
    return lambda *arguments, **target: diagnose(site.env.prefix, *arguments, **target)
