"""An ingress as a replica of Ray Serve."""

import asyncio
import os
from pathlib import Path
from typing import Any

from batonserve.cluster.local.open_files import fit_concurrency
from batonserve.cluster.serve.autoscaling_policy import ServeReplicas
from batonserve.cluster.serve.replica_process import prepare_replica
from batonserve.cluster.serve.replica_spec import Blueprint
from batonserve.cluster.serve.stop_order import FOLDER_VARIABLE
from batonserve.router.background_tasks import BackgroundTasks


class IngressReplica:
    async def __init__(self, blueprint: Blueprint, *_workers: Any) -> None:  # type: ignore[misc]
        """Binding the worker deployments as arguments is what makes them part of the application."""
        prepare_replica(blueprint.environment)
        from batonserve.router.api.app import build_app
        from batonserve.router.control.controller import Steward
        from batonserve.router.dispatch.connections import Exchange
        from batonserve.router.dispatch.dispatcher import Dispatcher
        from batonserve.router.dispatch.fleet import Fleet
        from batonserve.router.dispatch.placement import Policy
        from batonserve.router.observability.timeline_sinks import timeline_sinks
        from batonserve.router.text.preprocessor import Intake

        plan = await asyncio.to_thread(blueprint.plan_here, False)
        intake = await asyncio.to_thread(Intake, plan)
        intake.vetter.start()
        settings, registry = plan.settings, blueprint.registry
        policy = Policy(plan.cache_layout, plan.min_remote_tokens, settings.scheduler_min_load_score)
        self._tasks = BackgroundTasks()
        exchange = Exchange(settings.secret, settings.worker_timeout_seconds, self._tasks)
        dispatcher = Dispatcher(Fleet(registry.connect(), policy), exchange, settings.max_waiting_time, self._tasks)
        replicas = ServeReplicas(registry.topic)
        self._steward = Steward(dispatcher, replicas, blueprint.capacity, settings, timeline_sinks(settings))
        self._app = build_app(fit_concurrency(settings), intake, self._steward)

    async def reconfigure(self, user_config: object) -> None:
        """Serve calls this before the first request, and after each edit."""
        self._steward.declare(user_config)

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
