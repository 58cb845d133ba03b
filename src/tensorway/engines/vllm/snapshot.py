"""Reads the weights in a worker's memory, and notices when they change."""

import hashlib
import itertools
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from tensorway import settings
from tensorway.engines.checkpoint import UnknownWeightsError, checkpoint_digest, checkpoint_files
from tensorway.engines.fingerprint import checksum, sample
from tensorway.engines.keys import digest

# These copy the files' weights as they are. What any other loader does, only the memory can tell.
_FILE_LOADERS = ("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer", "pt", "mistral")
_VERSIONED_PACKAGES = ("vllm", "torch", "transformers")
_TENSORS_IN_A_GLANCE = 4
_SHARE_OF_CPU_TIME = 0.004
_IDENTITY_ROWS = 512


class _Weight(NamedTuple):
    module: torch.nn.Module
    name: str
    sample: bytes
    checksum: bytes


class Snapshot:
    """The weights at one moment. Once `changed`, it stays so."""

    def __init__(self, models: Sequence[torch.nn.Module], earlier: "Snapshot | None" = None) -> None:
        self.changed = False
        self.hidden = "" if models else "vLLM moves them while it runs"
        """Why some weights are not covered, if any are not."""
        self._weights: list[_Weight] = []
        self._packed: dict[torch.nn.Module, tuple[Callable[..., torch.Tensor], bytes]] = {}
        self._turns = itertools.count(step=_TENSORS_IN_A_GLANCE)
        self._scan_after = 0.0
        whole = hashlib.sha256()
        for model in models:
            for path, module in model.named_modules():
                for name, found in self._read(module, earlier):
                    # An engine that can take adapters wraps its layers.
                    whole.update(f"{path.removesuffix('.base_layer')}.{name}".encode() + found)
        self.digest = whole.hexdigest()

    def glance(self) -> bool:
        """Whether the next few tensors still look the same. A step of training changes nearly every one."""
        first, count = next(self._turns), len(self._weights)
        some = [self._weights[(first + step) % count] for step in range(min(count, _TENSORS_IN_A_GLANCE))]
        self.changed |= any(sample(getattr(each.module, each.name)) != each.sample for each in some)
        return not self.changed

    def verify(self) -> None:
        """Reads every byte as often as a small share of the engine's time allows, and else a sample of each tensor."""
        self.changed |= any(module.cpu_linear is not known[0] for module, known in self._packed.items())
        start = time.process_time()
        if start < self._scan_after:
            self.changed |= any(sample(getattr(each.module, each.name)) != each.sample for each in self._weights)
            return
        self.changed |= any(checksum(getattr(each.module, each.name)) != each.checksum for each in self._weights)
        self._scan_after = start + (time.process_time() - start) / _SHARE_OF_CPU_TIME

    def _read(self, module: Any, earlier: "Snapshot | None") -> Iterator[tuple[str, bytes]]:
        # The other buffers are worked out from the configuration, or are scratch space.
        buffers = [item for item in module.named_buffers(recurse=False) if _is_persistent(module, item[0])]
        for name, tensor in [*module.named_parameters(recurse=False), *buffers]:
            if tensor.is_meta or hasattr(tensor, "__tensor_flatten__"):
                self.hidden = f"{type(module).__name__}.{name} is no plain tensor"
                continue
            self._weights.append(_Weight(module, name, sample(tensor), checksum(tensor)))
            yield f"{name} {tensor.dtype} {tuple(tensor.shape)}", self._weights[-1].checksum
        if _is_packed(module):
            known = earlier._packed.get(module) if earlier else None
            self._packed[module] = known if known and known[0] is module.cpu_linear else _unpack(module)
            yield "packed", self._packed[module][1]
        elif _lost_its_matrix(module):
            self.hidden = f"{type(module.quant_method).__name__} keeps them outside the model's parameters"


def _is_persistent(module: torch.nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def _is_packed(module: Any) -> bool:
    return "cpu_linear" in vars(module) and not module.weight.numel()


def _lost_its_matrix(module: Any) -> bool:
    if getattr(module, "quant_method", None) is None or hasattr(module, "get_attn_backend"):
        return False
    return not any(weight.ndim > 1 for weight in module.parameters()) and not any(map(_is_packed, module.modules()))


@torch.inference_mode()
def _unpack(module: Any) -> tuple[Callable[..., torch.Tensor], bytes]:
    """On a CPU, vLLM gives a matrix to oneDNN for good. Its product with the identity is that matrix, exactly."""
    width = getattr(module, "input_size_per_partition", module.input_size)
    found = hashlib.sha256()
    for first in range(0, width, _IDENTITY_ROWS):
        rows = torch.zeros(min(_IDENTITY_ROWS, width - first), width, dtype=module.weight.dtype)
        rows.diagonal(first).fill_(1)
        found.update(checksum(module.cpu_linear(rows, module.weight, None)))
    return module.cpu_linear, found.digest()


def code_digest(models: Sequence[torch.nn.Module]) -> str:
    """Covers the code that comes with a checkpoint or a plugin."""
    names = {type(module).__module__ for model in models for module in model.modules()}
    foreign = [sys.modules.get(name) for name in names if name.partition(".")[0] not in _VERSIONED_PACKAGES]
    files = [Path(file) for source in foreign if (file := getattr(source, "__file__", None))]
    return digest(sorted(hashlib.sha256(file.read_bytes()).hexdigest() for file in files))


def origin_digest(config: Any) -> str:
    """Names the checkpoint that this engine has just loaded, or raises UnknownWeightsError."""
    load, speculative = config.load_config, config.speculative_config
    models = [model for model in (config.model_config, speculative and speculative.draft_model_config) if model]
    if load.load_format not in _FILE_LOADERS:
        raise UnknownWeightsError(models[0].model, f"--load-format {load.load_format} may not take them from its files")
    files = []
    for model in models:
        name = model.model_weights or model.model
        files.append(checkpoint_digest(name, revision=model.revision, download_dir=load.download_dir))
        # vLLM names an instance by the nanosecond of its start. The Hugging Face cache never rewrites a file.
        started = int(config.instance_id) if config.instance_id.isdigit() else 0
        local = checkpoint_files(name).values() if settings.typed_path(name).exists() else ()
        if any(path.stat().st_ctime_ns > started for path in local):
            raise UnknownWeightsError(name, "its files changed while the engine started")
    # A folder may hold the weights in several formats, which need not agree.
    return digest(files, load.load_format, load.model_loader_extra_config, load.ignore_patterns)
