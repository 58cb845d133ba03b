"""Works out the metrics that follow from a run's others."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tensorway.runs.errors import LedgerDownError
from tensorway.runs.ingest.chips import peak_tflops
from tensorway.runs.ingest.clean import clean_value
from tensorway.runs.schema import HARDWARE, MODELS, Run, TableSchema

Query = Callable[..., Sequence[Any]]
"""A ledger's `query`."""


class Deriver:
    def __init__(self, query: Query) -> None:
        self._query = query
        self._registered = functools.cache(self._look_up)

    def fill_in(self, run: Run, *, estimate_flops: bool = False) -> list[str]:
        """Sets tokens a second and MFU where they are missing. Returns what the user should know about them.

        Raises InvalidRowError for a rate that cannot be.
        """
        notes = []
        if run.metrics_tokens_per_second is None and run.metrics_step_time:
            tokens = (run.workload_gbs or 0) * (run.workload_sequence_length or 0)
            run.metrics_tokens_per_second = tokens / run.metrics_step_time or None
        run.metrics_tokens_per_second = clean_value("metrics_tokens_per_second", float, run.metrics_tokens_per_second)
        if run.metrics_mfu is not None:
            return []
        tflops = run.metrics_tflops_per_second
        if tflops is None and estimate_flops and run.metrics_tokens_per_second and run.hardware_num_chips:
            model = self._registered(MODELS, run.model_id)
            if model and model.parameter_size_in_billions:
                tflops = (
                    6e-3 * model.parameter_size_in_billions * run.metrics_tokens_per_second / run.hardware_num_chips
                )
                notes.append("It gives no TFLOP/s, so MFU counts 6 FLOPs a parameter and token, as for a dense model.")
        if tflops is None:
            return []
        if (hardware := self._registered(HARDWARE, run.hardware_id)) is None:
            return ["It gets no MFU, since its hardware could not be looked up."]
        if not (peak := peak_tflops(hardware, run.workload_precision)):
            return [
                f"It gets no MFU, since the peak of {run.hardware_id!r} is unknown. Register it with --tflops first."
            ]
        if tflops > peak:
            return [
                f"It gets no MFU, since that would be {tflops / peak:.0%}, above 1: {tflops:.4g} TFLOP/s a chip "
                f"against a peak of {peak:g}. Check the hardware and the precision."
            ]
        run.metrics_mfu = tflops / peak
        return notes

    def _look_up(self, table: TableSchema, key: str) -> Any:
        try:
            return next(iter(self._query(table.row_type, **{table.key: key})), None)
        except LedgerDownError:
            return None  # The run is still worth keeping for later.
