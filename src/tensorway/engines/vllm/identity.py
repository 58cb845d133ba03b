"""Names, in the scheduler, what the workers compute with: settings, weights and adapters."""

import dataclasses
import secrets
import time
from collections.abc import Iterable
from typing import Any

from tensorway.engines.checkpoint import UnknownWeightsError, checkpoint_digest, checkpoint_stamp
from tensorway.engines.connection import Connection, log
from tensorway.engines.keys import KeyScheme, digest
from tensorway.engines.vllm import compat
from tensorway.engines.vllm.messages import Survey

_ASK_AGAIN_SECONDS = 1


class Identity:
    """The keys of one set of weights. They are named by the bytes in the workers' memory.

    Engines that split a model differently hold different bytes. So the first engine that loads a checkpoint records
    its name for it in the cache, and one with another split that has loaded the same files takes that name.
    """

    def __init__(self, base: KeyScheme, surveys: list[Survey], *, split: str, touched: bool, connection: Connection):
        """`touched` is whether code from outside vLLM has run in the workers."""
        layouts = {part: layout for survey in surveys for part, layout in survey.layouts.items()}
        self.parts: dict[int, list[str]] = {}
        for group, part in sorted(layouts):
            self.parts.setdefault(group, []).append(part)
        self._base = dataclasses.replace(base, layout=digest(sorted(layouts.items())))
        self._split = digest(split)
        self._connection = connection
        origins = {survey.origin for survey in surveys}
        origin = origins.pop() if len(origins) == 1 else None
        self.weights = digest(sorted((survey.rank, survey.weights) for survey in surveys))
        if not all(survey.complete for survey in surveys):
            origin = None if touched else origin
            self.weights = digest(self.weights, origin or secrets.token_hex())
            if not origin:
                connection.warn(
                    "This engine's weights may have changed, and Tensorway cannot read them all. "
                    "Until it restarts, it shares KV with no other."
                )
        self._record = origin and f"checkpoint/{digest(dataclasses.asdict(self._base), origin)}"
        self._own = self._agreed = self._split + self.weights
        """Who gave the name, and the name, as the record has them."""
        self._ask_at = 0.0

    def agree(self) -> None:
        """It may wait for the network."""
        if self._record and time.monotonic() >= self._ask_at:
            record = bytearray(self._agreed.encode())
            self._connection.write([self._record], lambda _: [record])
            [found] = self._connection.read([self._record], [record])
            if found:
                # Where the split is the same, the bytes can be compared, and they decide.
                self._agreed = self._own if record.startswith(self._split.encode()) else record.decode()
            self._ask_at = time.monotonic() + _ASK_AGAIN_SECONDS if found else 0

    def scheme(self, adapter: str | None) -> KeyScheme:
        name = self._agreed[len(self._split) :]
        return dataclasses.replace(self._base, model=digest(self._base.model, name, adapter))


class Adapters:
    """Names each LoRA adapter by its files, and by how much of them the engine applies."""

    def __init__(self, settings: object) -> None:
        self._settings = settings
        self._known: dict[int, tuple[str, str] | None] = {}

    def is_in_doubt(self, lora: Any) -> bool:
        """Whether `digest` has given up on this adapter's number. It reads no file."""
        return self._known.get(lora.lora_int_id, True) is None

    def differ(self, numbers: Iterable[int]) -> bool:
        """Whether these adapters may have different weights."""
        return len({known[1] if (known := self._known.get(number)) else number for number in numbers}) > 1

    def digest(self, lora: Any) -> str | None:
        """Returns None where it is not sure which weights the workers hold under this adapter's number."""
        files = self.note(lora.lora_int_id, lora.lora_name, lora.lora_path if compat.is_in_its_files(lora) else None)
        return files and digest(files, self._settings, getattr(lora, "is_3d_lora_weight", None))

    def note(self, number: int, name: str, path: str | None) -> str | None:
        """The workers may hold the files at `path` under this number, or with no path, other weights."""
        if self._known.get(number, True) is None:
            return None
        # A worker keeps the old weights until it happens to evict them.
        cause = "its files have changed, or are not what was loaded. Load it from its files under a new id"
        try:
            if path is not None:
                stamp = checkpoint_stamp(path)
                known = self._known[number] = self._known.get(number) or (stamp, checkpoint_digest(path))
                if known[0] == stamp:
                    return known[1]
        except UnknownWeightsError as error:
            cause = f"{error.args[1]}. Load it from a local folder"
        self._known[number] = None
        log.warning("The adapter %r runs without Tensorway: %s.", name, cause)
        return None
