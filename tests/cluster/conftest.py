import asyncio
import contextlib
import gc
import http.server
import threading

import pytest

KEY = "a key"


@pytest.fixture(scope="session")
def collector():
    """Takes spans as an OpenTelemetry collector does, and keeps each with its service's name."""
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            for group in ExportTraceServiceRequest.FromString(body).resource_spans:
                (service,) = (a.value.string_value for a in group.resource.attributes if a.key == "service.name")
                server.spans += [(service, span) for scope in group.scope_spans for span in scope.spans]
            self.send_response_only(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.spans, server.url = [], f"http://127.0.0.1:{server.server_port}/v1/traces"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="session")
def featured(checkpoints, collector, tmp_path_factory):
    """A cluster on IPv6 with KV over TCP and every option turned on, over a model that reasons and calls tools."""
    from served import Served
    from tiny import config_for

    from batonserve.bench.workloads.adapters import write_adapter

    request_log = tmp_path_factory.mktemp("log") / "requests.jsonl"
    adapter = write_adapter(tmp_path_factory.mktemp("lora"), config_for(checkpoints.chatty()).source.config, 8, 0, 1)
    flags = {
        "--lora-modules": f"First={adapter.folder}",
        "--max-loras": 1,
        "--request-log": request_log,
        "--otlp-traces-endpoint": collector.url,
        "--device": "cpu",
        "--cpu-threads": 1,
        "--decode": 2,
        "--max-num-seqs": 8,
        "--num-gpu-blocks-override": 600,
        "--kv-transport": "tcp",
        "--swap-space": 0.05,
        "--scheduler-ttl": 8,
        "--host": "::1",
        "--api-key": KEY,
        "--allowed-origins": "https://a.example, https://b.example/",
        "--reasoning-parser": "qwen3",
        "--speculative-config": '{"method": "ngram", "prompt_lookup_min": 1}',
        "--early-stop-config": '{"enable_early_stop": true, "window_size": 1000, "threshold": 1e-30}',
    }
    with Served(
        checkpoints.chatty(), *(part for flag in flags.items() for part in flag), host="[::1]", key=KEY
    ) as served:
        served.request_log, served.adapter = request_log, adapter
        yield served


@pytest.fixture
def one_decoder(featured):
    """For tests that count on a prefix cache hit in `featured`.

    A repeat may go to the other decode worker. With a tiny model, timings decide whether that one borrows or computes.
    """
    from served import eventually

    eventually(lambda: featured.states("decode") == ["ready"] * 2)  # or a killed one's successor could join later
    with featured.drained(featured.workers("decode")[0]["id"]):
        yield


@pytest.fixture(scope="session")
def two_of_each(tmp_path_factory):
    """SmolLM2 on two prefill and two decode workers, behind two ingresses and an operator's Redis with responses."""
    from served import Served, redis_server
    from tiny import SMOL

    flags = "--device", "cpu", "--prefill", 2, "--decode", 2, "--ingress", 2, "--cpu-threads", 1
    flags += ("--enable-responses-store",)
    with redis_server(tmp_path_factory.mktemp("redis")) as url, Served(SMOL, *flags, "--redis", url) as served:
        served.redis = url
        yield served


@pytest.fixture
def run(checkpoints, tmp_path, monkeypatch):
    """Runs a scenario against an `in_process_cluster.Cluster`."""
    from in_process_cluster import Cluster
    from served import redis_server

    async def within(scenario, url, folder):
        async with contextlib.AsyncExitStack() as ending:
            await scenario(Cluster(folder or checkpoints.get(), url, ending))

    monkeypatch.setattr(gc, "freeze", lambda: None)  # or no test's workers would ever be collected
    with redis_server(tmp_path) as url:
        yield lambda scenario, folder=None: asyncio.run(within(scenario, url, folder))
