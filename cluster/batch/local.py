"""This machine as a batch's server: a cluster's own ingress and workers, without Ray, Redis or an HTTP port."""

import asyncio
import contextlib
import gc
import logging
import secrets
from collections.abc import AsyncIterator, Callable

from starlette.types import ASGIApp, Message

from batonserve.cluster.batch.local_workers import LocalWorkers
from batonserve.cluster.batch.server import Reply
from batonserve.cluster.text_only_imports import import_transformers_without_torch
from batonserve.cluster.worker.kv_pool import transport_on_one_host
from batonserve.engine.config import EngineConfig, make_engine_config
from batonserve.router.registry.memory_registry import MemoryRegistry
from batonserve.router.text.request_body import Json
from batonserve.scaling import Counts, flatten
from batonserve.settings import Settings

_NO_OBJECTIVES = {"prefill.first_token_ms": 3.6e6, "decode.inter_token_ms": 3.6e6}
"""Nobody waits for a token, so every step is filled, and prompts keep their order."""
_FOR_SERVING = {"api_key", "api_keys_file", "admin_key", "max_waiting_time", "enable_responses_store"}
_SHAPE_ANSWERS = {
    *("tokenizer", "tokenizer_revision", "chat_template", "default_chat_template_kwargs", "generation_config"),
    *("override_generation_config", "tool_call_parser", "reasoning_parser", "enable_early_stop", "early_stop_config"),
    *("logprobs_mode", "skip_tokenizer_init"),
}
"""The settings that can change an answer, and that the system fingerprint does not cover."""
_WORKER_TIMEOUT_SECONDS = 600
"""No other worker could take over from a slow one."""
_CACHED_WORDS = 256
"""By the tokenizer, in each of the ingress's threads. Its own size lets them grow by some 300 MiB in a long batch."""
_POLL_SECONDS = 0.05
_log = logging.getLogger(__name__)


class LocalServer:
    has_live_adapters = False

    def __init__(self, app: ASGIApp, engine_config: EngineConfig, concurrency: int) -> None:
        settings = engine_config.settings
        self.model = settings.model_names[0]
        self.names = (*settings.model_names, *engine_config.adapters)
        self.concurrency = concurrency
        self.settings: Json = settings.model_dump(mode="json", include=_SHAPE_ANSWERS)
        self.settings["lora_modules"] = {name: adapter.digest for name, adapter in engine_config.adapters.items()}
        self._app = app

    async def send(self, method: str, path: str, body: bytes) -> Reply:
        incoming = asyncio.Queue[Message]()
        incoming.put_nowait({"type": "http.request", "body": body})
        sent: list[Message] = []

        async def take(message: Message) -> None:
            sent.append(message)

        scope = {"type": "http", "method": method, "path": path, "query_string": b"", "headers": []}
        try:
            await self._app(scope, incoming.get, take)
        except Exception:  # noqa: BLE001 - as under an HTTP server, it costs only this request
            _log.exception("A request to %s failed", path)
            return Reply(500, b"Internal Server Error")
        start, *parts = sent
        return Reply(start["status"], b"".join(part["body"] for part in parts))


class _FixedReplicas:
    """Nothing starts or stops a batch's workers."""

    def __init__(self, counts: Counts) -> None:
        self._counts = counts

    async def read(self) -> Counts:
        return dict(self._counts)

    async def write(self, counts: Counts) -> None:
        pass


@contextlib.asynccontextmanager
async def local_server(given: Settings, say: Callable[[str], None]) -> AsyncIterator[LocalServer]:
    engine_config = make_engine_config(_for_a_batch(given))
    transport_on_one_host(engine_config)
    registry = MemoryRegistry(_WORKER_TIMEOUT_SECONDS)
    async with asyncio.TaskGroup() as tasks:
        workers = LocalWorkers(engine_config, registry, tasks)
        place = f"{engine_config.gpus} GPU{'s' * (engine_config.gpus > 1)}" if engine_config.gpus else "the CPU"
        say(f"Starting {workers.count} worker{'s' * (workers.count > 1)} on {place}.")
        with workers.running():
            await asyncio.sleep(0)  # they load while this process imports the ingress
            async with _ingress(engine_config, registry, workers.count) as app:
                waiting_too = 2 * engine_config.dimensions.max_seqs * workers.count
                is_chosen = "max_concurrency" in given.model_fields_set
                yield LocalServer(app, engine_config, given.max_concurrency if is_chosen else waiting_too)


def _for_a_batch(given: Settings) -> Settings:
    """Undivided unless told otherwise, since the split serves latency."""
    defaults = {"prefill": 0, "worker_timeout_seconds": _WORKER_TIMEOUT_SECONDS, "audit_share": 0}
    fixed = {
        "cluster_secret": secrets.token_urlsafe(32),
        "scaling": _NO_OBJECTIVES | flatten(given.scaling or {}),
        "max_concurrency": 2**31,  # the batch keeps its own count
        "disable_uvicorn_access_log": True,
    }
    return Settings.model_validate(defaults | given.model_dump(exclude_unset=True, exclude=_FOR_SERVING) | fixed)


@contextlib.asynccontextmanager
async def _ingress(engine_config: EngineConfig, registry: MemoryRegistry, workers: int) -> AsyncIterator[ASGIApp]:
    """Gives it once so many workers are ready."""
    import_transformers_without_torch()
    from batonserve.router.api.app import build_app
    from batonserve.router.background_tasks import BackgroundTasks
    from batonserve.router.control.controller import Controller
    from batonserve.router.control.role_assignment import Capacity
    from batonserve.router.dispatch.connections import ZeroMqDialer
    from batonserve.router.dispatch.dispatcher import Dispatcher
    from batonserve.router.dispatch.fleet import Fleet
    from batonserve.router.dispatch.placement import Policy
    from batonserve.router.observability.timeline_sinks import timeline_sinks
    from batonserve.router.text.preprocessor import Preprocessor

    settings = engine_config.settings
    preprocessor = Preprocessor(engine_config)
    if resize_cache := getattr(preprocessor.tokenizer.core.model, "_resize_cache", None):
        resize_cache(_CACHED_WORDS)
    policy = Policy(engine_config.cache_layout, engine_config.min_remote_tokens, settings.scheduler_min_load_score)
    fleet = Fleet(registry, policy)
    tasks = BackgroundTasks()
    dialer = ZeroMqDialer(settings.secret, settings.worker_timeout_seconds, tasks)
    with contextlib.closing(Dispatcher(fleet, dialer, None, tasks, settings.audited_share)) as dispatcher:
        replicas = _FixedReplicas(settings.replicas)
        controller = Controller(dispatcher, replicas, Capacity(), settings, timeline_sinks(settings))
        app = build_app(settings, preprocessor, controller)
        while len(fleet.ready_workers()) < workers:
            await asyncio.sleep(_POLL_SECONDS)
            await fleet.refresh()
        controller.declare(None)
        gc.freeze()  # a full collection that walked the libraries' objects would leave the workers idle
        yield app
