"""Asking another machine about itself with nothing but its shell."""

import re
from collections.abc import Callable, Sequence
from typing import TypeVar

from gpuenv.base import tasks
from gpuenv.data.cards import NVIDIA_VENDOR_ID, PciDevice, other_gpus
from gpuenv.hardware.description import Description, reported_driver, with_system
from gpuenv.hardware.local.driver import hides_gpus, proves_a_gpu
from gpuenv.hardware.names import lookup_gpu
from gpuenv.hardware.parse import smi

MAX_AT_ONCE = 64

_Item = TypeVar("_Item")

# Each part starts with a mark, because login scripts print what they like.
SCRIPT = """\
{
PATH="$PATH:/usr/bin:/usr/local/nvidia/bin:/usr/lib/wsl/lib"; LC_ALL=C; export PATH LC_ALL
echo; echo @gpuenv system; uname -srm
echo @gpuenv glibc; getconf GNU_LIBC_VERSION
echo @gpuenv table; nvidia-smi
echo @gpuenv query
fields=name,driver_version,pci.device_id
nvidia-smi --query-gpu=$fields,compute_cap --format=csv ||
    { echo @gpuenv query; nvidia-smi --query-gpu=$fields --format=csv; }
echo @gpuenv kernel; cat /proc/driver/nvidia/version /proc/driver/nvidia/gpus/*/information
echo @gpuenv devices
for device in /sys/bus/pci/devices/*; do
    read class <$device/class && case $class in 0x03*|0x12*)
        [ -e /sys/bus/pci/drivers/vfio-pci/${device##*/} ] || echo $(cat $device/vendor $device/device)
    esac
done
echo @gpuenv jetson; cat /etc/nv_tegra_release
echo @gpuenv end
} 2>/dev/null </dev/null
"""


def read_answer(output: str) -> Description | None:
    """What `SCRIPT` printed; None if it did not run to its end."""
    pieces = re.split(r"(?m)^@gpuenv (\w+)\n", output)
    parts = dict(zip(pieces[1::2], pieces[2::2], strict=True))
    if "end" not in parts:
        return None
    table, kernel = parts.get("table", ""), parts.get("kernel", "")
    found = with_system(Description(observed=True), parts.get("system", ""))
    found = found._replace(wsl="microsoft" in parts.get("system", "").lower())
    glibc = re.match(r"glibc 2\.(\d+)", parts.get("glibc", ""))
    if found.linux and not glibc:
        return found._replace(failure="it has no glibc, which PyTorch's wheels need")
    ids = re.findall(r"(?m)^0x([0-9a-f]{4}) 0x([0-9a-f]{4})$", parts.get("devices", ""))
    devices = [PciDevice(int(vendor, 16), int(device, 16)) for vendor, device in ids]
    found = found._replace(glibc=(2, int(glibc[1])) if glibc else None, gpus=other_gpus(devices))

    error = smi.find_error(table)
    header = smi.read_table(table)
    listed = smi.read_query(parts.get("query", "")) or header
    if listed and listed.gpus and not error:
        cuda = header.cuda if header else None
        return found._replace(gpus=listed.gpus + found.gpus, driver=listed.driver, cuda=cuda)
    # A job that was given no GPU sees none through nvidia-smi, but the kernel's driver still lists them.
    models = re.findall(r"(?m)^Model:\s+(.+)", kernel)
    version = re.search(r"NVRM version:.*?\s(\d{3}\.[\d.]+)\s", kernel)
    if models and version and hides_gpus(error):
        return found._replace(
            gpus=(*map(lookup_gpu, models), *found.gpus), driver=reported_driver(version[1])
        )
    if proves_a_gpu(error, wsl=found.wsl) or any(device.vendor_id == NVIDIA_VENDOR_ID for device in devices):
        cause = f"nvidia-smi says: {error}" if error else "it has an NVIDIA GPU but no nvidia-smi"
        return found._replace(failure=cause, broken_driver=True)
    if parts.get("jetson", "").strip():
        return found._replace(failure="it is a Jetson without nvidia-smi; run `gpuenv detect` on it")
    return found


def ask_all(ask: Callable[[_Item], Description], items: Sequence[_Item]) -> list[Description]:
    """Return each item's answer, asking many at once."""

    def answer(item: _Item) -> Description:
        try:
            return ask(item)
        except OSError as error:
            return Description(failure=str(error))

    return tasks.in_parallel(answer, items, MAX_AT_ONCE)
