"""The data modules. Programs read and edit their underscored attributes, so those names are part of the surface."""

import enum
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import lightning
import webdataset  # type: ignore[import-untyped]

from tensorway.compat.webdatamodule import stages
from tensorway.compat.webdatamodule.utils import pickles_to_tars, suffix_list
from tensorway.errors import TensorwayError, UsageError


class Split(enum.Enum):
    train = enum.auto()
    val = enum.auto()
    test = enum.auto()


class UnknownSplitError(TensorwayError, RuntimeError):
    """A stage needs a split that has no folder."""


BySplit = Mapping[Split, Any] | None
_STAGES = {"fit": [Split.train, Split.val], "validate": [Split.val], "test": [Split.test], "predict": [Split.test]}


class WebDataModule(lightning.LightningDataModule):
    """Feeds each split's shards, `{dir}/{prefix}-*.tar`, through a webdataset pipeline.

    The members that match `suffix_keys_wds` form a tuple, which goes through `pipeline_wds` in the workers, and
    through `pipeline_prebatch_wld` in the main process. `kwargs_wds` and `kwargs_wld` go to WebDataset and
    WebLoader, on which `invoke_wds` and `invoke_wld` list (method, keywords) to call last. Pickles are trusted.
    """

    def __init__(
        self,
        suffix_keys_wds: str | Iterable[str],
        dirs_tars_wds: Mapping[Split, str | os.PathLike[str]],
        prefix_tars_wds: str = "wdshards",
        pipeline_wds: BySplit = None,
        pipeline_prebatch_wld: BySplit = None,
        kwargs_wds: BySplit = None,
        kwargs_wld: BySplit = None,
        invoke_wds: BySplit = None,
        invoke_wld: BySplit = None,
    ) -> None:
        super().__init__()
        suffixes = suffix_list(suffix_keys_wds, "suffix_keys_wds")
        self._suffix_keys_wds = suffixes if isinstance(suffix_keys_wds, Iterator) else suffix_keys_wds
        self._dirs_tars_wds = dirs_tars_wds
        self._prefix_tars_wds = prefix_tars_wds
        self._pipeline_wds = pipeline_wds
        self._pipeline_prebatch_wld = pipeline_prebatch_wld
        self._kwargs_wds = kwargs_wds
        self._kwargs_wld = kwargs_wld
        self._invoke_wds = invoke_wds
        self._invoke_wld = invoke_wld
        self._dataset: dict[Split, Any] = {}

    def setup(self, stage: str) -> None:
        if stage not in _STAGES:
            raise NotImplementedError(f"Data setup with {stage=} is not implemented. Use {', '.join(_STAGES)}.")
        for split in _STAGES[stage]:
            self._dataset[split] = self._setup_wds(split)

    def train_dataloader(self) -> Any:
        return self._setup_dataloader(Split.train)

    def val_dataloader(self) -> Any:
        return self._setup_dataloader(Split.val)

    def test_dataloader(self) -> Any:
        return self._setup_dataloader(Split.test)

    def predict_dataloader(self) -> Any:
        return self._setup_dataloader(Split.test)

    def _setup_wds(self, split: Split) -> Any:
        if split not in self._dirs_tars_wds:
            raise UnknownSplitError(f"There is no folder of tars for {split}. Add one to dirs_tars_wds.")
        paths = stages.shard_paths(self._dirs_tars_wds[split], self._prefix_tars_wds)
        patterns = [f"*.{suffix.lower()}" for suffix in suffix_list(self._suffix_keys_wds, "suffix_keys_wds")]
        dataset = stages.decoded_samples(paths, _setting(self._kwargs_wds, split) or {}).extract_keys(*patterns)
        return _extend(dataset, _setting(self._pipeline_wds, split), _setting(self._invoke_wds, split))

    def _setup_dataloader(self, split: Split) -> Any:
        if self._dataset.get(split) is None:
            raise UsageError(f"The dataset for {split} is not set up. Call setup() with its stage first.")
        loader = webdataset.WebLoader(self._dataset[split], **(_setting(self._kwargs_wld, split) or {}))
        return _extend(loader, _setting(self._pipeline_prebatch_wld, split), _setting(self._invoke_wld, split))


class PickledDataWDS(WebDataModule):
    """A WebDataModule whose prepare_data() packs `{dir_pickles}/{name}.{suffix}` for each split's names."""

    def __init__(
        self,
        dir_pickles: str | os.PathLike[str],
        names_subset: Mapping[Split, Iterable[str]],
        *args: Any,
        n_tars_wds: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self._dir_pickles = dir_pickles
        self._names_subset = names_subset
        self._n_tars_wds = n_tars_wds

    def prepare_data(self) -> None:
        by_folder: dict[str, tuple[Split, list[str]]] = {}
        for split, subset in self._names_subset.items():
            # pickles_to_tars refuses a str.
            names: Any = subset if isinstance(subset, str) else list(subset)
            other, packed = by_folder.setdefault(os.path.realpath(self._dirs_tars_wds[split]), (split, names))
            if packed != names:
                raise UsageError(
                    f"The shards of {split} would replace those of {other} in {self._dirs_tars_wds[split]}. "
                    "Give each split its own folder in dirs_tars_wds."
                )
        for split, names in by_folder.values():
            output = self._dirs_tars_wds[split], self._prefix_tars_wds
            pickles_to_tars(self._dir_pickles, names, self._suffix_keys_wds, *output, min_num_shards=self._n_tars_wds)


def _setting(settings: BySplit, split: Split) -> Any:
    return settings.get(split) if settings else None


def _extend(pipeline: Any, more: Any, calls: Iterable[tuple[str, Mapping[str, Any]]] | None) -> Any:
    if more is not None:
        pipeline = pipeline.compose(*more) if isinstance(more, Iterable) else pipeline.compose(more)
    for method, keywords in calls or ():
        pipeline = getattr(pipeline, method)(**keywords)
    return pipeline
