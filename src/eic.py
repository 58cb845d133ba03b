"""`import eic`, served by Tensorway's cache. See docs/eic.md."""

from tensorway.compat.eic import *  # noqa: F403
from tensorway.compat.eic import __all__ as __all__
