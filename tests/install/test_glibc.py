"""Installs for a target whose glibc is older than this machine's."""

import platform
from dataclasses import replace

import pytest

from gpuenv.base.errors import NoSolutionError
from gpuenv.base.files import sha256_of
from gpuenv.hardware.local.system import this_glibc
from gpuenv.install.installer import installing
from gpuenv.install.wheelhouse.read import from_wheelhouse
from gpuenv.model.plan import Package
from tests.support.elf import make_library
from tests.support.wheels import write_wheel

pytestmark = pytest.mark.skipif((this_glibc() or (0, 0)) < (2, 28), reason="needs glibc 2.28")
OLD, NEW, UNTAGGED = (
    f"{kind}_{platform.machine()}" for kind in ("manylinux_2_17", "manylinux_2_28", "linux")
)


def offered(shop, *platforms, **options):
    wheels = [write_wheel(shop.folder, "tool", "1", tag=f"py3-none-{each}", **options) for each in platforms]
    return Package("tool", "1", hashes=tuple(f"sha256:{sha256_of(wheel)}" for wheel in wheels))


def for_old_glibc(shop, package):
    plan = shop.plan(package)
    machine = replace(plan.target.machines[0], glibc=(2, 17))
    return replace(plan, target=replace(plan.target, machines=(machine,)))


@pytest.mark.parametrize("installer", ["uv", pytest.param("pip", marks=pytest.mark.big)])
def test_the_targets_wheel_replaces_this_machines(shop, env, installer):
    package = offered(shop, OLD, NEW)
    shop.install(package)
    assert env.distributions()["tool"].platform_tags == {NEW}
    with installing(for_old_glibc(shop, package), env, shop.client, installer=installer):
        assert env.distributions()["tool"].platform_tags == {OLD}


@pytest.mark.parametrize("tag", [NEW, UNTAGGED])
def test_a_package_with_no_file_for_the_target_is_not_installed(shop, env, tag):
    package = offered(shop, tag, files={"tool/libtool.so": make_library(glibc="2.28")})
    with pytest.raises(NoSolutionError) as caught, installing(for_old_glibc(shop, package), env, shop.client):
        pass
    assert caught.value.details == ["tool needs glibc 2.28"]
    assert "tool" not in env.distributions()


def test_a_wheelhouse_last_filled_for_a_newer_glibc_gives_the_targets_hash(shop):
    package = offered(shop, OLD, NEW)
    (shop.folder / "requirements.txt").write_text(f"tool==1 --hash={package.hashes[1]}\n")
    assert from_wheelhouse(for_old_glibc(shop, package), shop.folder).packages[0].hashes == package.hashes[:1]
