"""Loads vLLM's weights from a published version: at start-up, and through its weight-transfer API."""

import contextlib
import copy
import functools
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
import torch

from tensorway.engines.vllm import compat
from tensorway.errors import TensorwayError, UsageError
from tensorway.weights import Subscriber, WeightsError

with compat.interface():
    from vllm.distributed.parallel_state import get_pp_group, get_tp_group
    from vllm.distributed.weight_transfer.base import WeightTransferEngine
    from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
    from vllm.model_executor.model_loader import DefaultModelLoader, register_model_loader, reload

log = logging.getLogger("tensorway.engines")

_NAME = "tensorway"


class Source(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    name: str | None = None
    address: str | None = None
    version: int | None = None
    wait: float | None = None
    """Seconds to wait for `version`, or for the first one."""


@functools.cache
def register() -> None:
    register_model_loader(_NAME)(TensorwayLoader)
    WeightTransferEngineFactory.register_engine(_NAME, TensorwayTransfer)


class TensorwayLoader(DefaultModelLoader):  # type: ignore[misc]
    """vLLM's own loader with another source of tensors, so it still checks that every parameter was loaded."""

    def __init__(self, load_config: Any) -> None:
        self._source = _parse(load_config.model_loader_extra_config, "--model-loader-extra-config")
        plain = copy.copy(load_config)
        plain.load_format, plain.model_loader_extra_config = "auto", {}
        super().__init__(plain)

    def download_model(self, model_config: Any) -> None:
        pass

    def load_model(self, vllm_config: Any, model_config: Any, *arguments: Any, **options: Any) -> Any:
        # A draft model with a checkpoint of its own is not what was published.
        is_published = model_config.model == vllm_config.model_config.model
        loader: Any = super() if is_published else DefaultModelLoader(self.load_config)
        return loader.load_model(vllm_config, model_config, *arguments, **options)

    def get_all_weights(self, model_config: Any, model: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
        with _subscribe(self._source) as subscriber:
            yield from _tensors(subscriber, self._source)


class TensorwayTransfer(WeightTransferEngine):  # type: ignore[misc]
    """`update_weights` loads a version from start to end, so one that fails leaves no layer half made."""

    def __init__(self, config: Any, vllm_config: Any, *arguments: Any, **options: Any) -> None:
        super().__init__(config, vllm_config, *arguments, **options)
        load = vllm_config.load_config
        first = _parse(
            load.model_loader_extra_config if load.load_format == _NAME else {}, "the loader's configuration"
        )
        self._source = Source(name=first.name, address=first.address)

    def parse_init_info(self, init_dict: Mapping[str, Any]) -> Source:
        return _parse(init_dict, "init_info", self._source)

    def parse_update_info(self, update_dict: Mapping[str, Any]) -> Source:
        return _parse(update_dict, "update_info", self._source)

    def init_transfer_engine(self, init_info: Source) -> None:
        _subscribe(init_info).close()
        self._source = init_info

    def start_weight_update(self) -> None:
        pass

    def update_weights(self, update_info: Mapping[str, Any]) -> None:
        self.receive_weights(self.parse_update_info(update_info))
        if self.device.type != "cpu":
            torch.accelerator.synchronize()

    def receive_weights(self, update_info: Source) -> None:
        with _subscribe(update_info) as subscriber:
            tensors = _tensors(subscriber, update_info)
            try:
                with self._reloading():
                    self.model.load_weights(tensors)
            except TensorwayError as error:
                raise WeightsError(f"{error} The engine's weights are partly updated; update them again.") from None

    def finish_weight_update(self) -> None:
        pass

    def shutdown(self) -> None:
        pass

    @contextlib.contextmanager
    def _reloading(self) -> Iterator[None]:
        # From 0.34 vLLM may reload in place, which fails on the packed matrices of its own CPU back end.
        may_choose = hasattr(reload, "start_reload") and self.device.type != "cpu"
        (reload.start_reload if may_choose else reload.initialize_layerwise_reload)(self.model)
        try:
            yield
        finally:
            if may_choose:
                reload.finish_reload(self.model, self.model_config, self.device)
            else:
                reload.finalize_layerwise_reload(self.model, self.model_config)


def _parse(given: Mapping[str, Any], where: str, defaults: Source | None = None) -> Source:
    try:
        return msgspec.convert({**msgspec.structs.asdict(defaults or Source()), **given}, Source, strict=False)
    except (msgspec.ValidationError, TypeError) as error:
        raise UsageError(f"{where} is not valid: {error}. It may have {', '.join(Source.__struct_fields__)}.") from None


def _subscribe(source: Source) -> Subscriber:
    if not source.name:
        raise UsageError('Say which weights to load, as {"name": "NAME"} in --model-loader-extra-config or init_info.')
    return Subscriber(source.name, source.address)


def _tensors(subscriber: Subscriber, source: Source) -> Iterator[tuple[str, torch.Tensor]]:
    """The first rank chooses the version, since the newest may change between one rank's look and another's."""
    groups = get_tp_group(), get_pp_group()
    choice: Any = None
    if all(group.is_first_rank for group in groups):
        try:
            choice = subscriber._snapshot(source.version, source.wait).manifest.version()
        except TensorwayError as error:
            choice = error
    for group in groups:
        choice = group.broadcast_object(choice, src=0)
    if isinstance(choice, TensorwayError):
        raise choice
    log.info("Loading version %s of %r.", choice.number, source.name)
    snapshot = subscriber._snapshot(choice.number)
    if snapshot.manifest.digest != choice.digest:
        raise WeightsError(f"Version {choice.number} of {source.name!r} was replaced meanwhile. Load it again.")
    return subscriber._tensors(snapshot)
