"""Asking for torch's pages before the resolver is imported, so that they travel in the meantime."""

from gpuenv.index.client import IndexClient
from gpuenv.index.torch_index import torch_index_of
from gpuenv.model.builds import FAMILY
from gpuenv.model.request import Request


def ask_ahead(client: IndexClient, request: Request) -> None:
    """Only for pages that resolving is sure to want. The client keeps each answer, or fault, for it."""
    asked = [req.name for req in request.requirements if req.name in FAMILY and not req.marker]
    index = torch_index_of(client)
    lookups = [index.files, client.project] if index else [client.project]
    names = dict.fromkeys(["torch", *asked] if asked else [])
    client.let_start([client.submit(lookup, name) for name in names for lookup in lookups])
