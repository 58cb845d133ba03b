"""With this folder on PYTHONPATH, a process takes Tensorway's native modules from the folder in CAMPAIGN_MODULES."""

import importlib.machinery
import os
import sys


class Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name not in ("tensorway._native", "tensorway._ucx"):
            return None
        if spec := importlib.machinery.PathFinder.find_spec(name, [os.environ["CAMPAIGN_MODULES"]]):
            return spec
        raise ImportError(f"{name} is not in {os.environ['CAMPAIGN_MODULES']}")


sys.meta_path.insert(0, Finder)
