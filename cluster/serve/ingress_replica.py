"""An ingress as a replica of Ray Serve."""

import asyncio
import gc
import os
from pathlib import Path
from typing import Any

from batonserve.cluster.local.open_files import fit_concurrency
from batonserve.cluster.serve.autoscaling_policy import ServeReplicas
from batonserve.cluster.serve.garbage_collection import collect_garbage
from batonserve.cluster.serve.replica_process import prepare_replica
from batonserve.cluster.serve.replica_spec import ReplicaSpec
from batonserve.cluster.serve.stop_order import FOLDER_VARIABLE
from batonserve.router.background_tasks import BackgroundTasks


class IngressReplica:
    async def __init__(self, replica_spec: ReplicaSpec, *_workers: Any) -> None:  # type: ignore[misc]
        """Binding the worker deployments as arguments is what makes them part of the application."""
        prepare_replica(replica_spec, "ingress")
        from batonserve.router.api.app import build_app
        from batonserve.router.control.controller import Controller
        from batonserve.router.dispatch.connections import ZeroMqDialer
        from batonserve.router.dispatch.dispatcher import Dispatcher
        from batonserve.router.dispatch.fleet import Fleet
        from batonserve.router.dispatch.placement import Policy
        from batonserve.router.observability.timeline_sinks import timeline_sinks
        from batonserve.router.text.preprocessor import Preprocessor

        engine_config = await asyncio.to_thread(replica_spec.config_here, False)
        preprocessor = await asyncio.to_thread(Preprocessor, engine_config)
        if preprocessor.tokenizer.is_loaded:
            preprocessor.sandbox.start()
        settings, registry = engine_config.settings, replica_spec.registry
        policy = Policy(engine_config.cache_layout, engine_config.min_remote_tokens, settings.scheduler_min_load_score)
        self._tasks = BackgroundTasks()
        dialer = ZeroMqDialer(settings.secret, settings.worker_timeout_seconds, self._tasks)
        fleet = Fleet(registry.connect(), policy)
        dispatcher = Dispatcher(fleet, dialer, settings.max_waiting_time, self._tasks, settings.audited_share)
        replicas = ServeReplicas(registry.topic)
        self._controller = Controller(dispatcher, replicas, replica_spec.capacity, settings, timeline_sinks(settings))
        self._app = build_app(fit_concurrency(settings), preprocessor, self._controller)
        gc.collect()
        gc.freeze()  # a full collection that walked the libraries' objects would stall every stream
        self._tasks.start(collect_garbage())

    async def reconfigure(self, user_config: object) -> None:
        """Serve calls this before the first request, and after each edit."""
        self._controller.declare(user_config)

    async def check_health(self) -> None:
        """Serve replaces a replica for which this raises."""
        self._tasks.check_health()

    async def __serve_build_asgi_app__(self) -> Any:
        from starlette.middleware import Middleware

        from batonserve.cluster.serve.drain import Drain

        app = self._app
        if folder := os.environ.get(FOLDER_VARIABLE):  # on other clusters, Serve decides when an ingress stops
            app.user_middleware.append(Middleware(Drain(Path(folder)).middleware))  # innermost, after keys and CORS
        return app
