"""Names what an SGLang server computes, from the weights in its memory, and follows each update of them.

SGLang tells a storage back end nothing of the model. So this finds the model's `WeightUpdater`, through which every
update goes, and wraps its methods.
"""

import functools
import gc
import logging
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from sglang.srt import runtime_context
from sglang.version import __version__ as sglang_version

from tensorway.engines.checkpoint import UnknownWeightsError, checkpoint_digest
from tensorway.engines.fingerprint import checksum
from tensorway.engines.keys import digest
from tensorway.engines.options import UnsupportedEngineError

log = logging.getLogger("tensorway.engines")

# Every other setting of the model, its adapters, drafts, kernels and media is in the key. These only say where the
# weights came from or how fast, how much is done or kept at once, or what is done with the logits.
_IRRELEVANT = (
    "allow_",
    "allowed_",
    "checkpoint_engine_",
    "custom_weight_loader",
    "delete_ckpt_after_loading",
    "device_lora_eviction_policy",
    "download_dir",
    "enable_memory_saver",
    "enable_watermark",
    "engine_info_bootstrap_port",
    "grammar_backend",
    "graph",
    "lora_drain_wait_threshold",
    "lora_paths",
    "max_device_loras",
    "max_host_loras",
    "media_url_",
    "mm_io_worker_num",
    "mm_preprocess_cache_size_mb",
    "mm_processor_worker_num",
    "model_checksum",
    "modelexpress_config",
    "mooncake_ib_device",
    "remote_instance_weight_loader_",
    "sampling_",
    "spec_trace_dir",
    "startup_weight_load_mode",
    "watermark_",
    "weight_cache_",
    "weight_loader_",
)
# These pick the weights, so they count only where `model_id` stands in for a digest.
_SOURCES = (
    "load_format",
    "model_loader_extra_config",
    "model_path",
    "revision",
    "speculative_draft_load_format",
    "speculative_draft_model_path",
    "speculative_draft_model_revision",
)
# With these, some experts lie outside the model's tensors.
_HIDING = ("enable_paged_experts", "kt_weight_path")

_identities: "weakref.WeakSet[Identity]" = weakref.WeakSet()


class Identity:
    """One rank's. The scheduler's thread reports what happens, and the storage threads ask for `current`."""

    def __init__(self, model_name: str, model_id: str | None) -> None:
        self._model_name = model_name
        self._model_id = model_id
        self._updaters = _find_updaters()
        self._label = _label()
        self._was_updated = False
        self._sessions: set[int] = set()
        self._is_changing = False
        self._is_in_doubt = False
        # A back end may be attached to a server that is already running.
        self._holds_kv = True
        self._holds_old_kv = False
        self._settings = _settings(), self._read_or_name(_adapters)
        self._weights: str | None = self._read_or_name(self._hash_weights)
        self._own: str | None = None
        self._store = dist.group.WORLD.get_group_store() if dist.is_initialized() else None  # type: ignore[union-attr]
        self._announce()
        _identities.add(self)

    def current(self) -> str | None:
        """None while the server's KV may be of other weights than these, which is then neither stored nor loaded."""
        if self._own is None or self._was_relabelled():
            return None
        if self._store is None:
            return digest([self._own])
        # A rank's KV depends on the other ranks' weights too. A collective would stall pipeline stages, which update
        # one after another.
        slots = [_slot(rank) for rank in range(dist.get_world_size())]
        ranks = self._store.multi_get(slots) if self._store.check(slots) else [b""]
        return digest([name.decode() for name in ranks]) if all(ranks) else None

    def note_loaded_kv(self) -> None:
        self._holds_kv = True

    def close(self) -> None:
        _identities.discard(self)
        self._updaters = []

    def _read_or_name(self, read: Callable[[], str]) -> str:
        """`model_id` stands in for what cannot be read, and only for that."""
        try:
            return read()
        except UnknownWeightsError:
            if not self._model_id:
                raise
            return digest(self._model_name, _settings(_SOURCES))

    def _was_relabelled(self) -> bool:
        """A new weight_version with no update means that something else has written into the weights' memory."""
        return self._label != _label() and not self._was_updated

    def _before_forward(self) -> None:
        if (self._is_in_doubt or self._was_relabelled()) and not self._is_changing:
            self._rehash()
        self._label, self._was_updated = _label(), False
        self._holds_kv = True
        self._holds_old_kv |= self._is_changing

    def _after_flush(self) -> None:
        self._holds_kv = self._holds_old_kv = False
        self._announce()

    def _doubt(self) -> None:
        self._is_in_doubt = True
        self._announce()

    def _before_update(self, updater: Any, method: str) -> None:
        if method == "begin_weight_update":
            self._sessions.add(id(updater))
        self._is_changing = self._was_updated = True
        self._announce()

    def _after_update(self, updater: Any, method: str) -> None:
        if method == "end_weight_update":
            self._sessions.discard(id(updater))
        if not self._sessions:
            self._rehash()

    def _rehash(self) -> None:
        old = self._weights
        try:
            self._weights = self._hash_weights()
        except UnknownWeightsError as error:
            log.warning("Tensorway cannot read this server's new weights, so it shares no KV: %s.", error.args[1])
            self._weights = None
        self._holds_old_kv |= self._holds_kv and self._weights != old
        self._is_changing = self._is_in_doubt = False
        self._announce()

    def _announce(self) -> None:
        is_known = self._weights and not (self._is_changing or self._is_in_doubt or self._holds_old_kv)
        self._own = digest(sglang_version, self._model_id, self._weights, self._settings) if is_known else None
        if self._store is not None:
            self._store.set(_slot(dist.get_rank()), self._own or "")

    def _hash_weights(self) -> str:
        if not self._updaters:
            raise UnknownWeightsError(self._model_name, "this process holds no model of SGLang's")
        if hiding := [name for name, value in _settings(_HIDING).items() if value]:
            raise UnknownWeightsError(self._model_name, f"{hiding[0]} keeps some of them elsewhere")
        return digest(sorted(map(self._hash_model, self._updaters)))

    def _hash_model(self, updater: Any) -> str:
        tensors = {name: each for name, each in updater.get_model().state_dict().items() if torch.is_tensor(each)}
        if offloaded := [name for name, each in tensors.items() if each.is_meta]:
            raise UnknownWeightsError(self._model_name, f"{offloaded[0]} is not in memory")
        config = updater.model_config.hf_config.to_dict() | {"_name_or_path": None, "transformers_version": None}
        return digest(config, {name: (each.dtype, each.shape, checksum(each).hex()) for name, each in tensors.items()})


def _slot(rank: int) -> str:
    return f"tensorway/weights/{rank}"


def _is_server() -> bool:
    return bool(runtime_context.get_context().is_config_namespace_published("model"))


def _label() -> str | None:
    return runtime_context.get_serving().weight_version if _is_server() else None


def _settings(only: tuple[str, ...] = ()) -> dict[str, object]:
    if not _is_server():
        return {}
    groups = (getattr(runtime_context, f"get_{name}")() for name in ("model", "lora", "spec", "exec", "mm"))
    given = dict(setting for group in groups for setting in _leaves(group))
    if only:
        return {name: given.get(name) for name in only}
    return {name: value for name, value in given.items() if name not in _SOURCES}


def _leaves(group: object) -> Iterator[tuple[str, object]]:
    for name, value in vars(group).items():
        if not name.startswith(("_", *_IRRELEVANT)):
            yield from _leaves(value) if isinstance(value, type(group)) else [(name, value)]


def _adapters() -> str:
    """SGLang's id for an adapter of --lora-paths is only its name and path. Those loaded later get random ones."""
    adapters = runtime_context.get_lora().lora_paths if _is_server() else None
    return digest([(adapter.lora_id, checkpoint_digest(adapter.lora_path)) for adapter in adapters or ()])


def _find_updaters() -> list[Any]:
    """The target model's, and any draft's."""
    if not _is_server():
        return []
    updater_type = _wrap_sglang()
    # The collector does not list the objects that SGLang has frozen.
    frozen = gc.get_freeze_count()
    gc.unfreeze()
    found = [each for each in gc.get_objects() if type(each) is updater_type]
    if frozen:
        gc.freeze()
    return found


@functools.cache
def _wrap_sglang() -> Any:
    try:
        from sglang.srt.managers.cache_controller import HiCacheController
        from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager as Manager
        from sglang.srt.model_executor.model_runner import ModelRunner
        from sglang.srt.model_executor.model_runner_components.weight_updater import WeightUpdater

        _wrap(ModelRunner, "forward", before=lambda identity, _: identity._before_forward())
        _wrap(HiCacheController, "reset", after=lambda identity, _: identity._after_flush())
        # Released memory may come back with other weights or with none, and one kind of check fills them with noise.
        for name in ("release_memory_occupation", "check_weights"):
            _wrap(Manager, name, before=lambda identity, _: identity._doubt())
        writers = [name for name in vars(WeightUpdater) if name.startswith(("update_weights", "load_weights"))]
        for name in ("begin_weight_update", "end_weight_update", *writers):
            before = functools.partial(Identity._before_update, method=name)
            _wrap(WeightUpdater, name, before=before, after=functools.partial(Identity._after_update, method=name))
    except (ImportError, AttributeError) as error:
        raise UnsupportedEngineError(
            f"Tensorway cannot follow the weights of SGLang {sglang_version} ({error}). Use SGLang 1.0."
        ) from None
    return WeightUpdater


_Hook = Callable[[Identity, Any], None]


def _wrap(owner: type, name: str, *, before: _Hook | None = None, after: _Hook | None = None) -> None:
    # SGLang's own registry of hooks passes over a method that a plugin has already wrapped.
    method = getattr(owner, name)

    def tell(hook: _Hook | None, instance: object) -> None:
        if hook:
            for identity in list(_identities):
                hook(identity, instance)

    @functools.wraps(method)
    def wrapped(instance: object, *arguments: object, **options: object) -> object:
        tell(before, instance)
        try:
            return method(instance, *arguments, **options)
        finally:
            tell(after, instance)

    setattr(owner, name, wrapped)
