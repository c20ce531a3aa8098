"""On a real GPU, every way of asking must agree with NVML, and CUDA itself must agree on what is visible."""

import shutil
import subprocess

import pytest

from gpuenv.hardware.cluster import SCRIPT, parse_probe
from gpuenv.hardware.local.driver import ask_cuda, ask_nvml, ask_smi, visible_gpus
from gpuenv.hardware.names import lookup_gpu

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="needs a GPU")]


@pytest.fixture
def nvml(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    answer = ask_nvml()
    assert answer.gpus
    return answer


def output_of(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_detect_and_the_table_of_names(nvml, gpuenv, summary):
    ((_, capabilities, driver),) = summary(gpuenv("detect", "--json"))
    assert capabilities == [str(lookup_gpu(gpu.gpu.name).capability) for gpu in nvml.gpus]
    assert driver == str(nvml.driver)


def test_the_fallback(nvml):
    assert ask_smi() == nvml._replace(source="nvidia-smi")


def test_the_questions_for_remote_machines(nvml):
    answer = parse_probe(output_of("sh", "-c", SCRIPT))
    assert (answer.gpus, answer.driver, answer.cuda) == (
        tuple(g.gpu for g in nvml.gpus),
        nvml.driver,
        nvml.cuda,
    )


@pytest.mark.parametrize(
    "options",
    [
        "",
        "-L",
        "-q",
        "-q -x",
        "--query-gpu=name,driver_version,memory.total --format=csv",
        "--query-gpu=index,gpu_name,compute_cap,driver_version,utilization.gpu --format=csv,nounits",
        "--query-gpu=name,driver_version,compute_cap --format=csv,noheader",
    ],
)
def test_each_form_of_nvidia_smi_can_be_piped(nvml, paste, summary, options):
    machines = summary(paste(output_of("nvidia-smi", *options.split())))
    assert [cap for _, found, _ in machines for cap in found] == [
        str(gpu.gpu.capability) for gpu in nvml.gpus
    ]
    assert machines[0][2] == (None if options == "-L" else str(nvml.driver))


@pytest.mark.parametrize(
    "value",
    ["", "0", "-1", "99", "0,-1", "-1,0", "0,99", "0,0", " 0", "0,", "0x", "none",
     "{uuid}", "{uuid:.12}", "GPU-zz", "{uuid},{uuid}", "0,{uuid}"]
)  # fmt: skip
def test_cuda_shows_what_we_say_it_shows(nvml, monkeypatch, value):
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", value.format(uuid=nvml.gpus[0].uuid))
    assert visible_gpus(nvml.gpus).gpus == ask_cuda(nvml.gpus)
