"""Real vLLMs, each in a process of its own that takes calls over a socket.

Importing vLLM takes longer than starting a tiny model, so one process imports it and forks the engines.
"""

import atexit
import ctypes
import functools
import gc
import inspect
import json
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from pathlib import Path
from unittest import mock

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_LOGGING_LEVEL": "ERROR",
    # From 0.36 the default is another, which fails on a CPU.
    "VLLM_RELOAD_MODE": "layerwise",
    # Even an eager engine compiles parts of its sampler, which takes longer than all the rest of its start.
    "TORCHDYNAMO_DISABLE": "1",
    "VLLM_ALLOW_INSECURE_SERIALIZATION": "1",
}
# A `prelude` for asynchronous scheduling, which is the default on a GPU, and which vLLM turns off on a CPU.
SCHEDULE_AHEAD = """
from vllm.platforms.cpu import CpuPlatform

def check(platform, config, usual=CpuPlatform.check_and_update_config):
    usual(config)
    config.scheduler_config.async_scheduling = True

CpuPlatform.check_and_update_config = classmethod(check)
"""
CALL_SECONDS = 180
DEFAULTS = {
    "model": MODEL,
    "dtype": "float32",
    "enforce_eager": True,
    "use_tqdm_on_load": False,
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


@functools.cache
def _forker():
    ours, theirs = socket.socketpair()
    environment = {**os.environ, **ENVIRONMENT}
    if source := os.getenv("VLLM_SOURCE"):
        environment["PYTHONPATH"] = os.pathsep.join([source, *filter(None, [os.getenv("PYTHONPATH")])])
    with theirs:
        command = [sys.executable, __file__, str(theirs.fileno())]
        process = subprocess.Popen(command, env=environment, pass_fds=[theirs.fileno()], stdout=sys.__stderr__)
    atexit.register(lambda: (ours.close(), process.wait()))
    return ours


class Engine:
    """Its methods are `Server`'s. It starts in the background, and the first call waits for that.

    `host` names a network namespace. VLLM_SOURCE may name a folder with another version of vLLM.
    """

    def __init__(self, *, host=None, environment=(), **arguments):
        ours, theirs = socket.socketpair()
        with ours, theirs:
            socket.send_fds(_forker(), [b"."], [theirs.fileno()])
            self.stream = ours.makefile("rw")
        print(json.dumps([host, dict(environment), DEFAULTS | arguments]), file=self.stream, flush=True)

    def __getattr__(self, method):
        if method.startswith("_"):
            raise AttributeError(method)

        def call(*arguments, **options):
            print(json.dumps([method, arguments, options]), file=self.stream, flush=True)
            reply = json.loads(self.stream.readline() or '{"error": "The engine has ended."}')
            if "error" in reply:
                raise EngineError(reply["error"])
            return reply["result"]

        return call

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def close(self):
        """Kills it."""
        self.stream.close()


class Server(logging.Handler):
    def __init__(self, arguments):
        super().__init__(logging.WARNING)
        self.logged = []
        logging.getLogger("tensorway").addHandler(self)

        from vllm import LLM
        from vllm.config import KVEventsConfig, KVTransferConfig

        if transfer := arguments.pop("kv_transfer_config", None):
            arguments["kv_transfer_config"] = KVTransferConfig(**transfer)
        if events := arguments.pop("kv_events_config", None):
            arguments["kv_events_config"] = KVEventsConfig(**events)
        if prelude := arguments.pop("prelude", None):
            exec(prelude, {})
        self.llm = LLM(**arguments)
        self.engine = self.llm.llm_engine
        self.count = 0
        self.outputs = {}

    def emit(self, record):
        self.logged.append(self.format(record))

    def warnings(self):
        logged, self.logged = self.logged, []
        return logged

    def add(self, prompts, *, tokens=8, lora=None, prompt_logprobs=None, image=None, transfer=None, **fields):
        from vllm import SamplingParams
        from vllm.lora.request import LoRARequest

        sampling = SamplingParams(
            temperature=0,
            max_tokens=tokens,
            ignore_eos=True,
            logprobs=0,
            prompt_logprobs=prompt_logprobs,
            extra_args=transfer and {"kv_transfer_params": transfer},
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

    def step_until_computed(self, tokens):
        """Until some request has got that far, by a load or by itself."""
        while not any(request.num_computed_tokens >= tokens for request in self.scheduler.requests.values()):
            self.step()

    def is_finished(self, name):
        return name in self.outputs and self.outputs[name].finished

    def finish(self, names):
        while not all(map(self.is_finished, names)):
            self.step()
        outputs = [self.outputs.pop(name) for name in names]
        return [
            {
                "tokens": list(output.outputs[0].token_ids),
                "logprob": output.outputs[0].cumulative_logprob,
                "reason": output.outputs[0].finish_reason,
                "cached": output.num_cached_tokens,
                "transfer": output.kv_transfer_params,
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

    def requests_remembered(self):
        """How many of vLLM's requests anything still refers to."""
        from vllm.v1.request import Request

        self.settle()
        gc.collect()
        return sum(type(each) is Request for each in gc.get_objects())

    def run_counting_preemptions(self, prompts, **options):
        names = self.add(prompts, **options)
        requests = list(self.scheduler.requests.values())
        results = self.finish(names)
        self.settle()
        return results, sum(request.num_preemptions for request in requests)

    def before_next_load(self, source):
        """Runs `source` between a lookup and its load, which no outside process could time. It gets the `keys`."""
        from tensorway.engines.paged import Mover

        load = Mover.load

        def interrupted(mover, transfers, *rest):
            Mover.load = load
            exec(source, {"keys": [key for transfer in transfers for key in transfer.keys]})
            return load(mover, transfers, *rest)

        Mover.load = interrupted

    def step_until_loading(self, count):
        """Until this many requests wait for a load, which takes a second."""
        from tensorway.engines.paged import Mover

        load = Mover._load
        with mock.patch.object(Mover, "_load", lambda *arguments: time.sleep(1) or load(*arguments)):
            while (
                sum(each.status.name == "WAITING_FOR_REMOTE_KVS" for each in self.scheduler.requests.values()) < count
            ):
                self.step()

    def run(self, source):
        """Evaluates `source` beside the engine, as its owner's program would."""
        import torch

        return eval(source, {"llm": self.llm, "torch": torch, "server": self})

    @property
    def model(self):
        return self.engine.model_executor.driver_worker.get_model()

    def metrics(self):
        """Each sample at /metrics, by its name and its operation or source."""
        from prometheus_client import REGISTRY

        return {
            ":".join(
                [sample.name, *(sample.labels[name] for name in ("operation", "source") if name in sample.labels)]
            ): sample.value
            for family in REGISTRY.collect()
            for sample in family.samples
        }

    def timed_without_connector(self, prompts, **options):
        """vLLM asks at each step whether it has a connector, so an idle engine's can be taken away."""
        from vllm.distributed.kv_transfer import kv_transfer_state

        with (
            mock.patch.object(self.scheduler, "connector", None),
            mock.patch.object(kv_transfer_state, "_KV_CONNECTOR_AGENT", None),
        ):
            return self.timed(prompts, **options)

    def seconds_in_connector(self, prompts, **options):
        """Returns the CPU time of the connector's calls and threads, and that of the whole engine."""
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
        before, start = threads(), time.process_time()
        with mock.patch.multiple(TensorwayConnector, **methods):
            self.generate(prompts, **options)
        return sum(spent) + threads() - before, time.process_time() - start

    def reset(self, *, connector=False):
        return self.llm.reset_prefix_cache(reset_connector=connector)


def serve(stream):
    host, environment, arguments = json.loads(stream.readline())
    os.environ.update(environment)
    if host:
        with Path("/run/netns", host).open() as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
    failure = None
    try:
        server = Server(arguments)
    except Exception:
        failure = traceback.format_exc()
    for line in stream:
        method, arguments, options = json.loads(line)
        # An engine that steps for ever ends, and so fails the tests that share it at once.
        signal.alarm(CALL_SECONDS)
        try:
            reply = {"error": failure} if failure else {"result": getattr(server, method)(*arguments, **options)}
        except Exception:
            reply = {"error": traceback.format_exc()}
        signal.alarm(0)
        print(json.dumps(reply), file=stream, flush=True)


def fork_engines(requests):
    gc.disable()
    import vllm_on_cpu  # noqa: F401

    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while descriptors := socket.recv_fds(requests, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as caller:
            if not os.fork():
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                os.setsid()
                try:
                    serve(caller.makefile("rw"))
                finally:
                    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    fork_engines(socket.socket(fileno=int(sys.argv[1])))
    os._exit(0)
