"""The routes through which operators see and change a cluster."""

from collections import Counter, defaultdict
from importlib import resources
from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from batonserve.errors import RequestError
from batonserve.messages import Role, WorkerReport
from batonserve.router import observability
from batonserve.router.api.http import json_response, read_admin_body
from batonserve.router.api.openai.replies import Json
from batonserve.router.api.rl_routes import RLRoutes
from batonserve.router.call import current_call
from batonserve.router.control.controller import Controller
from batonserve.router.dispatch.placement import is_exact
from batonserve.router.observability.metrics import KeyUsage, Scrape
from batonserve.router.registry.ingress_report import BOUNDS

_SCRIPTS = ("page", "calls", "charts", "chat", "dom", "events", "sizes", "workers")
PAGE = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    **{f"/{name}.js": (f"{name}.js", "text/javascript") for name in _SCRIPTS},
}
_PAGE_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src data:; frame-ancestors 'none'; form-action 'none'",
    "x-content-type-options": "nosniff",
}
_INGRESS_FIELDS = ("id", "streams", "prompt_tokens", "cached_tokens", "audits")
_WORKER_FIELDS = (
    *("id", "role", "home", "state", "host", "pid", "load_score", "running", "waiting", "queued_tokens"),
    *("blocks_total", "blocks_held", "prefill_tokens", "generated_tokens", "kv_bytes_received", "kv_wait_seconds"),
    *("kv_transports", "swap_blocks", "swap_restored_tokens", "migrated_requests", "preemptions", "ranks", "rank"),
    *("drafted_tokens", "accepted_tokens"),
    *("disk_restored_tokens", "disk_bytes_read", "disk_bytes_written", "disk_failures", "fault"),
)


class _RoleBody(msgspec.Struct):
    role: Role


class AdminRoutes:
    def __init__(self, controller: Controller, model: str, started_with: int) -> None:
        self._controller = controller
        self._fleet = controller.dispatcher.fleet
        self._model = model
        self._awaited = started_with

    def add_to(self, app: FastAPI) -> None:
        app.get("/v1/cluster")(self.cluster)
        app.get("/v1/cluster/config")(self.config)
        app.patch("/v1/cluster/config")(self.configure)
        RLRoutes(self._controller).add_to(app)
        app.put("/v1/cluster/workers/{worker}/role")(self.role)
        app.post("/v1/cluster/workers/{worker}/drain")(self.drain)
        app.delete("/v1/cluster/workers/{worker}/drain")(self.undrain)
        for route in (app.get("/health"), app.get("/ping"), app.post("/ping")):
            route(self.health)
        app.get("/metrics", include_in_schema=False)(self.metrics)
        for path in PAGE:
            app.get(path, include_in_schema=False)(_page)

    async def cluster(self) -> Response:
        await self._fleet.catch_up(self._fleet.refresh)
        controller = self._controller
        tenant = current_call().tenant
        latency = {
            name: list(map(sum, zip(*(report.times[name].counts for report in controller.ingresses), strict=True)))
            for name in ("first_token", "inter_token")
        }
        body = {
            "model": self._model,
            "exact": is_exact(self._fleet.members),
            "weights": controller.served_weights.folder,
            "weight_version": controller.served_weights.weight_version,
            "problems": [{"replica": name, "cause": cause} for name, cause in sorted(controller.problems.items())],
            "registry": self._fleet.registry.kind,
            "workers": list(map(_describe, controller.workers)),
            "ingresses": [{name: getattr(each, name) for name in _INGRESS_FIELDS} for each in controller.ingresses],
            "caller": {"is_admin": tenant is controller.tenants.admin, "api_key": tenant.name or None},
            "api_keys": _total_usage(self._usage()),
            "wanted": controller.targets.wanted,
            "decisions": controller.targets.decisions,
            "latency": {"bounds": BOUNDS} | latency,
        }
        return json_response(body)

    async def config(self) -> Response:
        await self._fleet.catch_up(self._controller.sync)
        return self._settings()

    async def configure(self, http: Request) -> Response:
        await self._controller.edit(await read_admin_body(http, dict[str, Any]))
        return self._settings()

    async def role(self, worker: str, http: Request) -> Response:
        return json_response(
            _describe(await self._controller.move(worker, (await read_admin_body(http, _RoleBody)).role))
        )

    async def drain(self, worker: str) -> Response:
        return json_response(_describe(await self._controller.dispatcher.drain(worker, True)))

    async def undrain(self, worker: str) -> Response:
        return json_response(_describe(await self._controller.dispatcher.drain(worker, False)))

    async def health(self) -> Response:
        """Healthy once the workers asked for have all joined, and from then on while any is left."""
        if self._awaited > 1:
            await self._fleet.catch_up(self._fleet.refresh)
        if outage := self._fleet.outage:
            raise RequestError(f"No worker can serve. {outage}", status=503)
        wanted, workers = self._controller.targets.wanted, self._controller.workers
        awaited = min(self._awaited, wanted["prefill"] + wanted["decode"])
        if len(workers) < awaited or not any(worker.state in ("ready", "loading", "sleeping") for worker in workers):
            raise RequestError(f"{len(workers)} of {awaited} workers have joined, or none is ready.", status=503)
        self._awaited = 1
        return json_response({"status": "ok"})

    async def metrics(self) -> Response:
        controller = self._controller
        scrape = Scrape(
            self._model,
            controller.workers,
            controller.ingresses,
            controller.targets.wanted,
            self._usage(),
            is_exact(self._fleet.members),
            len(controller.problems),
        )
        return Response(generate_latest(scrape), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    def _usage(self) -> list[KeyUsage]:
        """An API key is shown only its own."""
        own = current_call().tenant.name
        every = (
            (name, report.id, usage) for report in self._controller.ingresses for name, usage in report.usage.items()
        )
        return [each for each in every if own in ("", each[0])]

    def _settings(self) -> Response:
        desired = self._controller.desired
        return json_response(
            {"revision": desired.revision, "settings": desired.settings, "refusal": self._controller.refusal}
        )


async def _page(http: Request) -> Response:
    name, kind = PAGE[http.scope["route"].path]
    return Response((resources.files(observability) / "page" / name).read_bytes(), 200, _PAGE_HEADERS, kind)


def _total_usage(usage: list[KeyUsage]) -> list[Json]:
    totals = defaultdict[str, Counter[str]](Counter)
    for name, _, counts in usage:
        totals[name].update(msgspec.structs.asdict(counts))
    return [{"name": name, **counts} for name, counts in sorted(totals.items())]


def _describe(report: WorkerReport) -> Json:
    return {name: getattr(report, name) for name in _WORKER_FIELDS}
