"""Adds --load-format tensorway and the weight-transfer back end of that name. Every vLLM process runs this."""

import logging

from tensorway.errors import TensorwayError


def register() -> None:
    try:
        from tensorway.engines.vllm import live_weights
    except TensorwayError as error:
        # This engine may have no use for Tensorway, and must start all the same.
        logging.getLogger("tensorway.engines").warning("vLLM cannot load weights from Tensorway. %s", error)
    else:
        live_weights.register()
