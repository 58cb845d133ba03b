"""Serves a model with one vLLM that prefills and another that decodes, behind a small proxy.

    python examples/prefill_decode.py MODEL [FLAG FOR BOTH ENGINES...]

It needs vLLM. Everything runs on this host, with a node of its own. To spread it over several, start the same
engines there, each with TENSORWAY_ADDRESS set to one node or cluster.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import time
import urllib.request

from aiohttp import ClientError, ClientSession, ClientTimeout, web

import tensorway


def start_engine(stack: contextlib.ExitStack, port: int, address: str, flags: list[str], gpu: str | None) -> str:
    connector = {
        "kv_connector": "TensorwayConnector",
        "kv_connector_module_path": "tensorway.engines.vllm",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"address": address},
    }
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", *flags]
    command += ["--host", "127.0.0.1", "--port", str(port), "--kv-transfer-config", json.dumps(connector)]
    environment = {**os.environ, **({"CUDA_VISIBLE_DEVICES": gpu} if gpu else {})}
    engine = stack.enter_context(subprocess.Popen(command, env=environment, stdout=sys.stderr))
    stack.callback(engine.terminate)
    url = f"http://127.0.0.1:{port}"
    while engine.poll() is None:
        with contextlib.suppress(OSError), urllib.request.urlopen(f"{url}/health"):
            return url
        time.sleep(0.5)
    sys.exit(f"error: The engine for port {port} did not start. Its log is above.")


def proxy(prefiller: str, decoder: str) -> web.Application:
    """It speaks to the engines as vLLM's own proxies do, and knows nothing of Tensorway."""

    async def complete(request: web.Request) -> web.StreamResponse:
        body = await request.json()
        prefill = {name: value for name, value in body.items() if name not in ("stream_options", "min_tokens")}
        prefill |= {"stream": False, "max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
        if "max_completion_tokens" in prefill:
            prefill["max_completion_tokens"] = 1
        async with ClientSession(timeout=ClientTimeout()) as session:
            # Without a prefiller, the decoder does all the work.
            with contextlib.suppress(ClientError):
                async with session.post(prefiller + request.path, json=prefill, raise_for_status=True) as reply:
                    body["kv_transfer_params"] = (await reply.json()).get("kv_transfer_params")
            async with session.post(decoder + request.path, json=body) as reply:
                response = web.StreamResponse(status=reply.status, headers={"Content-Type": reply.content_type})
                await response.prepare(request)
                async for chunk in reply.content.iter_any():
                    await response.write(chunk)
                return response

    application = web.Application(client_max_size=1 << 26)
    application.add_routes([web.post("/v1/completions", complete), web.post("/v1/chat/completions", complete)])
    return application


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("model")
    parser.add_argument("--port", type=int, default=8000, help="the proxy's; the engines take the next two")
    parser.add_argument("--memory", default="1GiB", help="the cache's size")
    parser.add_argument(
        "--gpus", nargs=2, metavar=("PREFILLER", "DECODER"), default=[None, None], help="such as: 0 1,2"
    )
    options, flags = parser.parse_known_args()
    with contextlib.ExitStack() as stack:
        node = stack.enter_context(tensorway.local_node(memory=options.memory))
        prefiller, decoder = (
            start_engine(stack, options.port + number, node.address, [options.model, *flags], gpu)
            for number, gpu in enumerate(options.gpus, 1)
        )
        ready = f"Send requests to http://127.0.0.1:{options.port}/v1. The decoder's hits are at {decoder}/metrics."
        web.run_app(
            proxy(prefiller, decoder), host="127.0.0.1", port=options.port, print=lambda _: print(ready, flush=True)
        )


if __name__ == "__main__":
    main()
