"""A real vLLM in a process of its own, which takes calls on stdin and answers on stdout."""

import inspect
import json
import logging
import os
import subprocess
import sys
import threading
import time
import traceback
from unittest import mock

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_LOGGING_LEVEL": "WARNING",
}
DEFAULTS = {
    "model": MODEL,
    "dtype": "float32",
    "enforce_eager": True,
    "enable_prefix_caching": False,
    "kv_cache_memory_bytes": 512 << 20,
    "max_model_len": 4096,
}


def connector(address, role="kv_both", **options):
    return {
        "kv_connector": "TensorwayConnector",
        "kv_connector_module_path": "tensorway.engines.vllm",
        "kv_role": role,
        "kv_connector_extra_config": {"address": address, **options},
    }


class EngineError(Exception):
    pass


class Engine:
    """Its methods are `Server`'s. It starts in the background, and the first call waits for that."""

    def __init__(self, *, environment=(), **arguments):
        command = [sys.executable, __file__, json.dumps(DEFAULTS | arguments)]
        self.process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env={**os.environ, **ENVIRONMENT, **dict(environment)},
        )

    def __getattr__(self, method):
        def call(*arguments, **options):
            print(json.dumps([method, arguments, options]), file=self.process.stdin, flush=True)
            reply = json.loads(self.process.stdout.readline() or '{"error": "The engine has ended."}')
            if "error" in reply:
                raise EngineError(reply["error"])
            return reply["result"]

        return call

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def close(self):
        try:
            self.process.communicate(timeout=120)
        finally:
            self.process.kill()
            self.process.wait()


class Server(logging.Handler):
    def __init__(self, arguments):
        super().__init__(logging.WARNING)
        self.logged = []
        logging.getLogger("tensorway").addHandler(self)

        from vllm import LLM
        from vllm.config import KVTransferConfig

        if transfer := arguments.pop("kv_transfer_config", None):
            arguments["kv_transfer_config"] = KVTransferConfig(**transfer)
        self.llm = LLM(**arguments)
        self.engine = self.llm.llm_engine
        self.count = 0
        self.outputs = {}

    def emit(self, record):
        self.logged.append(self.format(record))

    def warnings(self):
        logged, self.logged = self.logged, []
        return logged

    def add(self, prompts, *, tokens=8, lora=None, prompt_logprobs=None, image=None, **fields):
        from vllm import SamplingParams
        from vllm.lora.request import LoRARequest

        sampling = SamplingParams(
            temperature=0, max_tokens=tokens, ignore_eos=True, logprobs=0, prompt_logprobs=prompt_logprobs
        )
        if image:
            from PIL import Image

            fields["multi_modal_data"] = {"image": Image.new("RGB", (32, 32), image)}
        names = []
        for prompt in prompts:
            self.count += 1
            names.append(str(self.count))
            inputs = {"prompt_token_ids": prompt, **fields}
            self.engine.add_request(names[-1], inputs, sampling, lora_request=lora and LoRARequest(*lora))
        return names

    def step(self, count=1):
        for _ in range(count):
            self.outputs.update((output.request_id, output) for output in self.engine.step())

    def finish(self, names):
        while self.engine.has_unfinished_requests():
            self.step()
        outputs = [self.outputs.pop(name) for name in names]
        return [
            {
                "tokens": list(output.outputs[0].token_ids),
                "logprob": output.outputs[0].cumulative_logprob,
                "reason": output.outputs[0].finish_reason,
                "cached": output.num_cached_tokens,
            }
            for output in outputs
        ]

    def generate(self, prompts, **options):
        results = self.finish(self.add(prompts, **options))
        self.settle()
        return results

    def timed(self, prompts, **options):
        """Returns the results, and the seconds until the last token and until the last save."""
        start = time.perf_counter()
        results = self.finish(self.add(prompts, **options))
        answered = time.perf_counter()
        self.settle()
        return results, answered - start, time.perf_counter() - start

    def abort(self, names):
        self.engine.abort_request(names)

    @property
    def scheduler(self):
        """None if it is in another process, where it settles by itself."""
        core = getattr(self.engine.engine_core, "engine_core", None)
        return core and core.scheduler

    def settle(self):
        """Steps until the saves have ended, as a server's own loop does."""
        while self.scheduler and self.scheduler.has_requests():
            self.step()

    def blocks_in_use(self):
        self.settle()
        pool = self.scheduler.kv_cache_manager.block_pool
        return pool.num_gpu_blocks - 1 - pool.get_num_free_blocks()

    def run_counting_preemptions(self, prompts, **options):
        names = self.add(prompts, **options)
        requests = list(self.scheduler.requests.values())
        results = self.finish(names)
        self.settle()
        return results, sum(request.num_preemptions for request in requests)

    def before_next_load(self, source):
        """Runs `source` between a lookup and its load, which no outside process could time."""
        from vllm.distributed.kv_transfer import get_kv_transfer_group

        worker = get_kv_transfer_group()

        def start_load_kv(*arguments, **options):
            if worker._get_connector_metadata().loads:
                del worker.start_load_kv
                exec(source, {"load": worker._get_connector_metadata().loads[0]})
            type(worker).start_load_kv(worker, *arguments, **options)

        worker.start_load_kv = start_load_kv

    def timed_without_connector(self, prompts, **options):
        """vLLM asks at each step whether it has a connector, so an idle engine's can be taken away."""
        from vllm.distributed.kv_transfer import kv_transfer_state

        with (
            mock.patch.object(self.scheduler, "connector", None),
            mock.patch.object(kv_transfer_state, "_KV_CONNECTOR_AGENT", None),
        ):
            return self.timed(prompts, **options)

    def seconds_in_connector(self, prompts, **options):
        """Returns the CPU time of the connector's calls and threads, and the time that the prompts took."""
        from tensorway.engines.vllm import TensorwayConnector

        spent = []

        def counted(method):
            def call(*arguments, **keywords):
                start = time.thread_time()
                result = method(*arguments, **keywords)
                spent.append(time.thread_time() - start)
                return result

            return call

        def threads():
            ours = [thread for thread in threading.enumerate() if thread.name.startswith("tensorway")]
            return sum(time.clock_gettime(time.pthread_getcpuclockid(thread.ident)) for thread in ours)

        methods = {name: counted(each) for name, each in vars(TensorwayConnector).items() if inspect.isfunction(each)}
        before = threads()
        with mock.patch.multiple(TensorwayConnector, **methods):
            *_, seconds = self.timed(prompts, **options)
        return sum(spent) + threads() - before, seconds

    def reset(self, *, connector=False):
        return self.llm.reset_prefix_cache(reset_connector=connector)


def serve():
    # vLLM logs to stdout.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    failure = None
    try:
        server = Server(json.loads(sys.argv[1]))
    except Exception:
        failure = traceback.format_exc()
    for line in sys.stdin:
        method, arguments, options = json.loads(line)
        try:
            reply = {"error": failure} if failure else {"result": getattr(server, method)(*arguments, **options)}
        except Exception:
            reply = {"error": traceback.format_exc()}
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    serve()
