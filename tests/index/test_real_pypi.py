"""The shipped tables against PyPI's own files."""

import random

import pytest

from gpuenv.data.frameworks import TORCH
from gpuenv.index.catalog import Catalog, read_variant
from gpuenv.index.client import IndexClient
from gpuenv.model.target import Platform
from gpuenv.settings.model import IndexSettings


@pytest.mark.big
@pytest.mark.parametrize("platform", Platform)
def test_a_sample_of_wheels_is_described_exactly_and_without_requests(platform):
    client = IndexClient(IndexSettings(torch_index=None))
    catalog = Catalog(client, platform)
    known = [build for name in TORCH.members for build in catalog.builds(name) if catalog.describes(build)]
    assert catalog.pypi_error is None
    requests = client.traffic.requests
    answers = {build: (catalog.metadata(build), catalog.variant_of(build)) for build in known}
    assert client.traffic.requests == requests
    for build in random.Random(0).sample(known, 15):
        metadata, variant = answers[build]
        assert metadata == client.metadata(build.file), build.file.filename
        if variant:
            assert read_variant(client, build.name, build.file) in (variant, None), build.file.filename
