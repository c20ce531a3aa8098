"""The variants that a stack may have, whether or not torch is in it."""

from __future__ import annotations

from collections.abc import Sequence

from gpuenv.compat import Device, Support, Variant, runtime_support
from gpuenv.compat.variants import CPU, variant_rank
from gpuenv.data.tables import toolkits
from gpuenv.model.variants import public_version
from gpuenv.resolver.model import Base, Compromise, Cost, Query


def is_wanted(variant: Variant, query: Query, devices: Sequence[Device]) -> bool:
    """Whether a variant is a candidate: the forced one, else any for CUDA. Without a GPU, others too."""
    if query.variant:
        return variant == query.variant
    others = (CPU, query.file_variant, query.preferred_variant)
    return variant.cuda is not None or (not devices and variant in others)


def variant_compromises(base: Base, query: Query, devices: Sequence[Device]) -> frozenset[Compromise]:
    variant, costs = base.variant, []
    torch_moves = base.torch and base.torch.version != public_version(query.preferred.get("torch", ""))
    if not torch_moves and query.preferred_variant not in (None, variant):
        costs.append(Cost.OTHER_VARIANT)
    if query.file_variant not in (None, variant):
        costs.append(Cost.NOT_THE_FILES_VARIANT)
    if variant.cuda and not devices:
        costs.append(Cost.CUDA_WITHOUT_GPU)
    return frozenset(Compromise(cost, "torch" if base.torch else "") for cost in costs)


def running_variants(query: Query, devices: Sequence[Device]) -> list[Variant]:
    """Return the candidates whose toolkit works on every device, best first."""
    named = (query.variant, query.file_variant, query.preferred_variant, CPU)
    known = dict.fromkeys([*filter(None, named), *(Variant.of_cuda(each.version) for each in toolkits())])
    running = (
        variant
        for variant in known
        if is_wanted(variant, query, devices) and not any(obstacle(variant, device) for device in devices)
    )
    drivers = [device.driver for device in devices]
    return sorted(running, key=lambda variant: variant_rank(variant, drivers, is_default=False))


def obstacle(variant: Variant, device: Device) -> str | None:
    """Return why a variant's own runtime and libraries do not work on a device."""
    cuda = variant.cuda
    if cuda is None:
        return None
    if device.driver and runtime_support(device.driver, cuda) is Support.NONE:
        return f"{device.driver} cannot run CUDA {cuda}"
    if device.capability < min(toolkits().at_or_before(cuda).capabilities):
        return f"CUDA {cuda} no longer supports {device.gpu}"
    return None
