"""GPUs from their names, as people type them and as tools print them."""

import re
from collections.abc import Iterable
from functools import lru_cache

from gpuenv.base.errors import InputError
from gpuenv.base.text import listing, quote_argument
from gpuenv.compat import Capability, CudaVersion, Gpu
from gpuenv.data.cards import Card, cards, cards_with_pci_id
from gpuenv.data.tables import toolkits
from gpuenv.hardware.matching import (
    MAX_NAME_LENGTH,
    is_cut_off,
    matching_cards,
    proper_name,
    similar_cards,
)
from gpuenv.model.fleet import variant_for

MAX_GPUS_PER_MACHINE = 1024
UNNAMED_GPU = Gpu("unnamed GPU", "cuda")

_CAPABILITY = (
    r"(?ai)(?P<prefix>(?:compute[ _]capability|capability|compute|cc|sm)[ _-]?)?"
    r"(?P<number>[1-9]\d?\.?\d)[af]?(?:\+ptx)?"
)
_WITH_CAPABILITY = r"(?a)(.*\S) *\((?:sm_)?([1-9]\d?\.\d|(?<=_)[1-9]\d{1,2})\)"
_COUNTED = (
    r"(?i)(?P<count>\d{1,2}) (?P<name>[a-wyz].*)",
    r"(?i)(?P<count>\d{1,3}) ?[x\u00d7*] ?(?P<name>\w.*)",
    r"(?i)(?P<name>.*\S)(?: \(?x| ?\(?[\u00d7*]) ?(?P<count>\d{1,3})\)?",
    r"(?i)(?P<name>.*\S)(?: \(?|:)(?P<count>\d{1,2})(?:x\)?|(?<=:\d)|(?<=:\d\d))",
)
_OTHER_VENDORS = {
    "rocm": r"(?i)(?<![a-z])(amd|radeon|instinct|mi ?\d{2,3}|gfx\d{3}|rx ?\d{3})",
    "xpu": r"(?i)(?<![a-z])(arc|pvc|intel.*(max|flex))(?![a-z])",
}
_DISPLAY_ONLY = (
    r"intel (u?hd|iris( xe| plus| pro)?|integrated)( graphics)?( p?\d{3,4})?|aspeed( ast\d+)?|matrox g200\w*"
)
_NO_GPU = frozenset(
    {"", "-", "--", "\u2013", "\u2014", "0", "no", "none", "no gpu", "cpu", "cpu only", "n/a"}
)


def means_no_gpu(text: str) -> bool:
    """Also true for a chip that only drives a display."""
    text = text.strip().lower().replace("cpu-", "cpu ").replace("(r)", "")
    return text in _NO_GPU or (
        text.startswith(("intel", "aspeed", "matrox")) and bool(re.fullmatch(_DISPLAY_ONLY, text))
    )


def other_family(name: str) -> str | None:
    """`rocm` or `xpu` for the name of an AMD or Intel GPU. One with a compute capability is NVIDIA's."""
    if len(name) > MAX_NAME_LENGTH or re.fullmatch(_WITH_CAPABILITY, name):
        return None
    return next((family for family, names in _OTHER_VENDORS.items() if re.search(names, name)), None)


def split_count(text: str) -> tuple[str, int]:
    """`("A100", 4)` from `4x A100`, `A100 x4` or `a100:4`."""
    text = " ".join(text.split())
    if len(text) <= MAX_NAME_LENGTH:
        for pattern in _COUNTED:
            if (match := re.fullmatch(pattern, text)) and not matching_cards(text):
                return match["name"], int(match["count"])
    return text, 1


def check_gpu_count(count: int) -> None:
    if count > MAX_GPUS_PER_MACHINE:
        raise InputError(
            f"{count} GPUs in one machine are more than the limit of {MAX_GPUS_PER_MACHINE}",
            hints=["check the count; one of each kind is enough to choose a stack"],
        )


def copies(gpu: Gpu, count: int) -> tuple[Gpu, ...]:
    check_gpu_count(count)
    return (gpu,) * count


def is_known(capability: Capability) -> bool:
    return toolkits().first_for(capability) is not None or any(c.capability == capability for c in cards())


def _written_capability(text: str) -> Capability | None:
    match = re.fullmatch(_CAPABILITY, text)
    if not match:
        return None
    capability = Capability.parse(match["number"])
    if is_known(capability):
        return capability
    # Only the prefix tells a GPU that is newer than our data from a CUDA version or a card's number.
    newest = max(max(toolkit.capabilities) for toolkit in toolkits())
    return capability if match["prefix"] and capability.major >= newest.major - 2 else None


def _common_capability(found: Iterable[Card]) -> Capability | None:
    capabilities = {card.capability for card in found}
    return capabilities.pop() if len(capabilities) == 1 else None


@lru_cache(maxsize=4096)
def lookup_gpu(text: str, pci_id: int | None = None) -> Gpu:
    """The GPU of that name, which it keeps. Its capability is None unless the name or PCI id settles it."""
    name = " ".join(text.split())
    if len(name) > MAX_NAME_LENGTH:
        return Gpu(f"{name[:MAX_NAME_LENGTH]}...", "cuda")
    if stated := re.fullmatch(_WITH_CAPABILITY, name):
        return Gpu(stated[1], "cuda", Capability.parse(stated[2]))
    if written := _written_capability(name):
        return Gpu(f"compute capability {written}", "cuda", written)
    by_id = _common_capability(cards_with_pci_id(pci_id)) if pci_id else None
    return Gpu(name, "cuda", by_id or _common_capability(matching_cards(name)))


def parse_gpu(text: str) -> Gpu:
    """The GPU that a person means by a name, a capability, or both as in `RTX 3090 (8.6)`."""
    name, _ = split_count(text)
    gpu = lookup_gpu(name)
    if gpu.capability is None:
        raise unsettled_error(gpu.name)
    if gpu.name != name or is_cut_off(name):
        return gpu
    return Gpu(proper_name(name, matching_cards(name)), "cuda", gpu.capability)


def host_kind(gpu: Gpu) -> str:
    """`jetson` or `grace` where the GPU comes with its own Arm processor; else empty."""
    found = matching_cards(gpu.name) or [card for card in cards() if card.capability == gpu.capability]
    kinds = {card.host for card in found}
    return kinds.pop() if len(kinds) == 1 else ""


def _choices(found: list[Card]) -> list[str]:
    names: dict[Capability, list[str]] = {}
    for card in sorted(found, key=lambda card: (card.capability, len(card.name))):
        names.setdefault(card.capability, []).append(card.name)
    return [
        f"{capability}: {', '.join(alike[:2])}{', ...' if len(alike) > 2 else ''}"
        for capability, alike in names.items()
    ]


def unsettled_error(name: str, where: str = "") -> InputError:
    """Why `name` gives no capability, and what to write instead."""
    subject = f"`{name}`{where and f' on {where}'}"
    found = matching_cards(name)
    ask = "`nvidia-smi -L` prints the whole name; give it, or the compute capability, as in `--gpu 8.6`"
    if name == UNNAMED_GPU.name:
        return InputError(f"nothing says which GPU is in {where}", hints=[ask])
    if found and is_cut_off(name):
        return InputError(f"the GPU name {subject} is cut off before it says which card it is", hints=[ask])
    if found:
        return InputError(f"{subject} can mean several kinds of GPU", details=_choices(found), hints=[ask])
    if family := other_family(name):
        return InputError(
            f"{subject} is not an NVIDIA GPU",
            hints=[f"use `--gpu none --variant {variant_for(family)}` for it"],
        )
    hints = []
    if re.fullmatch(r"\d\d\.\d", name, re.ASCII) and toolkits().get(CudaVersion.parse(name)):
        hints.append(f"{name} is a CUDA version; for the driver's, use `--cuda {name}`")
    elif not re.fullmatch(r"\d+\.\d+", name) and (similar := similar_cards(name)):
        hints.append(f"did you mean {listing((f'`--gpu {quote_argument(n)}`' for n in similar), 'or')}?")
    hints.append(
        "`nvidia-smi --query-gpu=name,compute_cap --format=csv` prints the compute capability; "
        "give it as in `--gpu sm_86`"
    )
    return InputError(f"{subject} is not a GPU that gpuenv knows", hints=hints)
