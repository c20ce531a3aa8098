"""What the number of machines costs. The ssh part needs root and sshd."""

import json
import os
import statistics
import tempfile
from pathlib import Path

from benchmarks._harness import GPUENV, PIP, environment, print_table, print_targets, timed
from tests.hardware import servers
from tests.support.nvml import FakeGpu, smi_script

RUNS = 15
KINDS = [
    (gpu, driver) for gpu in ("T4", "A100", "A40", "L4", "H100") for driver in ("535", "550", "570", "580")
]
FORMS = ("CSV", "TOML", "JSON", "sinfo")
SSH_HOSTS = 50
RESOLVE = ("resolve", "torch", "torchvision", "--offline", "--python-version", "3.12")


def seconds(commands, env, runs=RUNS):
    """Each one's median. They take turns, so that noise hits them alike; the first warms the caches."""
    turns = [[timed(command, env).seconds for command in commands] for _ in range(runs + 1)]
    return [statistics.median(times) for times in zip(*turns[1:], strict=True)]


def fleet_text(form, count):
    nodes = [(f"node{number:06}", *KINDS[number % len(KINDS)]) for number in range(count)]
    if form == "CSV":
        return "host,gpu,driver\n" + "".join(f"{name},4x {gpu},{driver}\n" for name, gpu, driver in nodes)
    if form == "TOML":
        table = '\n[[machine]]\nname = "{}"\ngpus = ["4 x {}"]\ndriver = "{}"\n'
        return "version = 1\n" + "".join(table.format(*node) for node in nodes)
    if form == "JSON":
        machines = [
            {"name": name, "driver": driver, "gpus": [{"name": gpu}] * 4} for name, gpu, driver in nodes
        ]
        return json.dumps({"machines": machines})
    return "".join(f"{name}|gpu|gpu:{gpu.lower()}:4|rack{rack}|idle\n" for name, gpu, rack in nodes)


def fleet_rows(folder, env):
    def load(form, counts, *command):
        for count in counts:
            (folder / f"fleet-{count}").write_text(fleet_text(form, count))
        return seconds([[GPUENV, *command, "--machine", folder / f"fleet-{count}"] for count in counts], env)

    for form in FORMS:
        large, small = load(form, (10_000, 20), *RESOLVE)
        yield f"`resolve` for 10,000 nodes from {form} / for 20", large, small, 1.5
    large, usual = load("CSV", (100_000, 10_000), "detect")
    yield "`detect` of 100,000 nodes from CSV / of 10,000", large, usual, 10


def ssh_rows(folder, env):
    """Both ends of every connection share this machine's cores, so only a delay shows what waiting costs."""
    answer = smi_script([FakeGpu("NVIDIA A30", "8.0")], "535.183.01", "12.2")
    delays = {"quick": 0, "slow": 0.5}
    scripts = {
        f"{kind}{n}": f"sleep {delay}; {answer}" for kind, delay in delays.items() for n in range(SSH_HOSTS)
    }
    with servers.ssh_hosts(folder, scripts) as programs:
        env = env | {"PATH": f"{programs}{os.pathsep}{env['PATH']}"}
        for kind, delay in delays.items():
            commands = [[GPUENV, "detect", "--ssh", f"{kind}[0-{last}]"] for last in (SSH_HOSTS - 1, 0)]
            every, one = seconds(commands, env, runs=5)
            yield f"{SSH_HOSTS} ssh hosts / one, each nvidia-smi call taking {delay} s", every, one, 5
        # Eight at a time, as sshd drops some of more than ten and nothing here would try them again.
        bare = ["/bin/sh", "-c", f"seq 0 {SSH_HOSTS - 1} | xargs -P 8 -I N ssh quickN true"]
        ours = [GPUENV, "detect", "--ssh", f"quick[0-{SSH_HOSTS - 1}]"]
        every, logins = seconds([ours, bare], env, runs=5)
        yield f"{SSH_HOSTS} ssh hosts / {SSH_HOSTS} times `ssh true`", every, logins, None


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        env = environment(folder)
        detect, pip = seconds([[GPUENV, "detect"], [PIP, "--version"]], env)
        rows = [("`detect` / `pip --version`", detect, pip, 1.5), *fleet_rows(folder, env)]
        if reason := servers.missing(servers.SSH_PROGRAMS):
            print(f"ssh hosts were not measured: that {reason}\n")
        else:
            rows += ssh_rows(folder, env)
    print_table(("seconds", "first", "second"), [(what, f"{a:.2f}", f"{b:.2f}") for what, a, b, _ in rows])
    print_targets((what, first / second, limit) for what, first, second, limit in rows)
