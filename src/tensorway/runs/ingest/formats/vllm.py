"""The JSON of `vllm bench serve --save-result`, and of `vllm bench throughput` and `latency` with --output-json."""

import math
import re
from datetime import UTC, datetime
from typing import Any

from tensorway.runs.ingest.parsed import ParsedRun
from tensorway.runs.ingest.source import Source

# Mean, median and percentiles of each latency, and each rate. The rest are counts and settings.
_SERVING_METRIC = re.compile(r"(mean|median|p[\d.]+)_\w+_ms|\w+_(throughput|goodput)")


def recognises(document: dict[str, Any]) -> bool:
    marks = {"request_throughput", "completed"}, {"elapsed_time", "num_requests"}, {"avg_latency", "percentiles"}
    return any(document.keys() >= each for each in marks)


def read(source: Source, document: dict[str, Any]) -> ParsedRun:
    reader = _serve if "request_throughput" in document else _throughput if "elapsed_time" in document else _latency
    values = {"model_id": document.get("model_id"), "workload_type": "inference", **reader(document)}
    return ParsedRun(source, values, [values["result_error"]] if values.get("result_error") else [])


def _serve(result: dict[str, Any]) -> dict[str, Any]:
    done = result["completed"]
    sent = result.get("num_prompts", done)
    failed = result.get("failed", sent - done)
    figures = {name: value for name, value in result.items() if _SERVING_METRIC.fullmatch(name)}
    # Figures under different loads are not comparable, so the load is part of the series.
    load = [f"{sent} requests"]
    if done:
        load.append(f"about {_rounded(result['total_input_tokens'] / done, steps=2)} tokens in")
    if done and "total_output_tokens" in result:
        load.append(f"{_rounded(result['total_output_tokens'] / done)} out")
    for name in ("request_rate", "burstiness", "max_concurrency", "ramp_up_start_rps", "ramp_up_end_rps"):
        if result.get(name) not in (None, "inf", 1 if name == "burstiness" else None):
            load.append(f"{name} {result[name]:g}")
    return {
        "benchmark_type": f"vllm serve: {', '.join(load)}",
        # vLLM writes this as the run ends, with no zone.
        "end_time": datetime.strptime(result["date"], "%Y%m%d-%H%M%S").replace(tzinfo=UTC),
        "metrics_e2e_time": result["duration"],
        "metrics_tokens_per_second": figures.pop("total_token_throughput", None),
        "named_metrics": figures | {"request_errors": failed},
        "result_success": done > 0,
        "result_error": f"{failed} of {sent} requests failed." if failed or not done else None,
        "configs_other": {
            name: value
            for name, value in result.items()
            if not _SERVING_METRIC.fullmatch(name) and not isinstance(value, list | dict)
        },
    }


def _throughput(result: dict[str, Any]) -> dict[str, Any]:
    requests, tokens = result["num_requests"], result["total_num_tokens"]
    return {
        "benchmark_type": f"vllm throughput: {requests} requests, about {_rounded(tokens / requests)} tokens each",
        "metrics_e2e_time": result["elapsed_time"],
        "metrics_tokens_per_second": result["tokens_per_second"],
        "named_metrics": {"requests_per_second": result["requests_per_second"]},
        "configs_other": {"num_requests": requests, "total_num_tokens": tokens},
    }


def _latency(result: dict[str, Any]) -> dict[str, Any]:
    figures = {f"p{share}_latency_seconds": seconds for share, seconds in result["percentiles"].items()}
    return {"benchmark_type": "vllm latency", "named_metrics": {"avg_latency_seconds": result["avg_latency"]} | figures}


def _rounded(tokens: float, steps: int = 1) -> int:
    """To so many steps for each doubling, since lengths differ a little from run to run, those of answers most."""
    return round(math.exp2(round(steps * math.log2(max(tokens, 1))) / steps))
