"""A drop-in for bionemo.webdatamodule's `datamodule` and `utils`, on Tensorway's reader and packer."""

from tensorway.shards.errors import import_extra

import_extra("lightning", "tensorway.compat.webdatamodule", "webdataset")
import_extra("webdataset", "tensorway.compat.webdatamodule", "webdataset")

from tensorway.compat.webdatamodule.datamodule import PickledDataWDS, Split, WebDataModule  # noqa: E402
from tensorway.compat.webdatamodule.utils import pickles_to_tars  # noqa: E402

__all__ = ["PickledDataWDS", "Split", "WebDataModule", "pickles_to_tars"]
