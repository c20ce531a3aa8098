"""A folder with every file of a plan, for machines that have no network."""

from gpuenv.install.wheelhouse.read import from_wheelhouse, wheelhouse_settings
from gpuenv.install.wheelhouse.write import check_wheelhouse, fill_wheelhouse

__all__ = ["check_wheelhouse", "fill_wheelhouse", "from_wheelhouse", "wheelhouse_settings"]
