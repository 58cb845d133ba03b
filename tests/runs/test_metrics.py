import pytest

from tensorway.runs.metrics import direction

HIGHER = """
    mfu tokens_per_second tflops_per_second ops/ms tok/s it/s samples/sec GB/s MiB/s req/min ops_per_ns tokens/s/gpu
    output_throughput throughput_tok_s memory_bandwidth eval/accuracy hit_rate qps samplesPerSecond
    tokens/gpu/s tokens_per_gpu_seconds steps_per_hour kernels_per_second
    all_to_all_bandwidth text_to_sql_accuracy it/min batches_per_minute queries_per_hour
"""
LOWER = """
    step_time e2e_time p99_ms mean_ttft_ms latency_ns latency_s decode_us ns/op s/it ms_per_token small_files_seconds
    train/loss eval_perplexity peak_memory eval_runtime end_to_end_latency request_errors
    loss_per_token errors_per_step time_per_output_token_ms test_throughput\tmedian_seconds
"""
IN_DOUBT = """
    tok_s tokens_sec ops_ms samples_s it_s frames_ms score free_memory time_saved errors_per_second throughput_loss
    accuracy_drop loss_scale std_ttft_ms memory_utilization cost_per_hour start_time time_between_failures
    tput_ms speed_ms inv_latency 1/latency neg_loss runtime_score real_time_factor samples_in_60_seconds tokens/time
    tokens_per_wall_time price_per_hour rent_per_hour steps_to_accuracy gc_pauses_per_second retransmits/s ooms/hour
"""


@pytest.mark.parametrize(("names", "better"), [(HIGHER, "higher"), (LOWER, "lower"), (IN_DOUBT, None)], ids=range(3))
def test_a_name_gives_a_direction_only_where_it_is_certain(names, better):
    names = [name.strip().replace("\t", " ") for name in names.split(" ") if name.strip()]
    assert {name: direction(name) for name in names if direction(name) != better} == {}
