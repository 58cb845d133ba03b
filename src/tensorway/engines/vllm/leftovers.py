"""vLLM's own caches go by names, so they may serve what other weights computed. Nothing that comes of it is saved."""

from typing import Any

from tensorway.engines.vllm import compat
from tensorway.engines.vllm.identity import Adapters


class Leftovers:
    """Each `survey` is the number of the reading of the weights that is in force, or under way."""

    def __init__(self, config: Any, scheduler: Any, adapters: Adapters) -> None:
        self._has_prefix_cache = config.cache_config.enable_prefix_caching
        self._scheduler = scheduler
        self._adapters = adapters
        self._first_survey: int | None = None
        self._outdated = False
        self._numbers: dict[tuple[str, str], set[int]] = {}
        """The adapters that have run under each name and path."""
        self._media: set[str] = set()

    def admit(self, request: Any, survey: int) -> None:
        if self._first_survey is None:
            self._first_survey = survey
        if lora := request.lora_request:
            self._numbers.setdefault((lora.lora_name, lora.lora_path), set()).add(lora.lora_int_id)

    def outdate(self, survey: int) -> None:
        """This survey has found new weights."""
        self._outdated |= self._first_survey not in (None, survey)
        self._media |= compat.encoded_media(self._scheduler)

    def reset(self) -> None:
        """vLLM has emptied its prefix cache."""
        self._first_survey, self._outdated, self._numbers = None, False, {}
        self._media &= compat.encoded_media(self._scheduler)

    def warning(self, request: Any, *, hit: bool) -> str | None:
        """Why this request must not be saved, if it must not. `hit` is whether vLLM had some of its KV."""
        if any(each.identifier in self._media for each in request.mm_features or ()):
            return (
                "vLLM's encoder cache holds media that earlier weights encoded, so requests with those are not saved. "
                "Call reset_encoder_cache() and then reset_prefix_cache() after each update."
            )
        lora = request.lora_request
        numbers = self._numbers.get((lora.lora_name, lora.lora_path), ()) if lora else ()
        if hit and self._has_prefix_cache and (self._outdated or self._adapters.differ(numbers)):
            return (
                "vLLM's own prefix cache holds KV of earlier weights, so requests that hit it are not saved. "
                "Call reset_prefix_cache() after each update of the model or of an adapter."
            )
        return None
