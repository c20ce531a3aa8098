"""The tables of known cards: `gpus.csv` for NVIDIA's, `other_gpus.csv` for AMD's and Intel's."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from gpuenv.compat import Capability, Gpu
from gpuenv.data.tables import read_table

NVIDIA_VENDOR_ID = 0x10DE


class PciDevice(NamedTuple):
    vendor_id: int
    device_id: int


class Card(NamedTuple):
    """One product. A name that was sold with several chips has a card for each capability."""

    name: str
    capability: Capability
    architecture: str
    host: str
    """`jetson` or `grace` for a GPU that comes with its own Arm processor; else empty."""
    pci_ids: str


@cache
def cards() -> tuple[Card, ...]:
    capability = cache(Capability.parse)
    return tuple(
        Card(row["name"], capability(row["capability"]), row["architecture"], row["host"], row["pci_ids"])
        for row in read_table("gpus.csv")
    )


def cards_with_pci_id(device_id: int) -> list[Card]:
    wanted = f"{device_id:04x}"
    return [card for card in cards() if wanted in card.pci_ids.split()]


def other_gpus(devices: Sequence[PciDevice]) -> tuple[Gpu, ...]:
    """Return each AMD or Intel chip that somebody may want to compute on.

    Display chips are not in the table, and beside an NVIDIA card an integrated GPU is only that.
    """
    others = [device for device in devices if device.vendor_id != NVIDIA_VENDOR_ID]
    return tuple(
        Gpu(row["name"], row["family"])
        for device in others
        for row in read_table("other_gpus.csv")
        if device.vendor_id == int(row["vendor_id"], 16)
        and int(row["first_id"], 16) <= device.device_id <= int(row["last_id"], 16)
        and (len(others) == len(devices) or not row["integrated"])
    )
