"""Routes for probes, Prometheus and the queue's report."""

from collections.abc import Awaitable, Callable, Collection

from fastapi import FastAPI, Request, Response
from fastapi.responses import PlainTextResponse

from ...broker.status import LogStatus
from ...schemas.bodies.replies import ModelReport, QueueReport
from ...schemas.policy import Caller
from ...store.views import Views
from ...telemetry.metrics import CONTENT_TYPE, Metrics, ReplicaState, Totals
from ..http.auth import Auth
from ..http.outgoing import json_response
from ..jobs.catalog import Catalog
from ..jobs.describer import Describer

# A replica that is further behind the log than this is better sent no requests.
_READY_LAG_S = 2.0


def add_probe_routes(app: FastAPI, auth: Auth, status: LogStatus, views: Collection[Views]) -> None:
    @app.get("/health", tags=["Operating"])
    async def health() -> dict[str, str]:
        """The process lives."""
        return {"status": "ok"}

    @app.get("/version", tags=["Operating"])
    async def get_version() -> dict[str, str]:
        """Of this replica."""
        return {"version": app.version}

    @app.get("/ready", tags=["Operating"])
    async def ready() -> dict[str, str]:
        """Jobs can be accepted. A worker need not be up."""
        auth.require_ready()
        status.require_current(_READY_LAG_S)
        for view in views:
            view.require_disk()
        return {"status": "ready"}


def add_status_routes(
    app: FastAPI,
    auth: Auth,
    catalog: Catalog,
    describer: Describer,
    metrics: Metrics,
    replica: Callable[[], ReplicaState],
    ask_peers: Callable[[], Awaitable[dict[str, Totals]]] | None,
) -> None:
    def shown_to(caller: Caller) -> set[str]:
        """The models that the caller may use. An admin operates them all."""
        offered = catalog.models if caller.settings.admin else catalog.offered(caller.settings)
        return {each.name for each in offered.values()}

    def reports_for(caller: Caller) -> list[ModelReport]:
        shown = shown_to(caller)
        return [each for each in describer.models() if each.model in shown]

    @app.get("/v1/queue", tags=["Operating"])
    async def queue(request: Request) -> QueueReport:
        """Depth, oldest wait and share for each model and lane, and the workers."""
        caller, state = auth.caller(request), replica()
        return QueueReport(
            now=state.now,
            tenant=caller.tenant,
            admin=caller.settings.admin,
            broker_up=state.is_connected,
            policy=state.limits.policy,
            capacity=state.limits.capacity,
            models=reports_for(caller),
            ignored_priority_headers=state.ignored_priority_headers,
        )

    @app.get("/v1/queue/history", tags=["Operating"])
    async def history(request: Request) -> Response:
        """Each lane's last hour, as far as this replica has seen it, for charts."""
        shown = shown_to(auth.caller(request))
        models = [
            {"model": name, "points": list(each.history)}
            for name, each in describer.activity.items()
            if name in shown
        ]
        return json_response({"now": describer.status.now(), "models": models})

    @app.get("/metrics", response_class=PlainTextResponse, tags=["Operating"])
    async def get_metrics(request: Request) -> Response:
        """For Prometheus. Only an admin's key sees the usage of other tenants."""
        caller = auth.caller(request)
        if ask_peers:
            metrics.absorb(await ask_peers())
        batches = {model: views.batches().values() for model, views in describer.views.items()}
        text = metrics.exposition(reports_for(caller), batches, replica(), caller)
        return Response(text, media_type=CONTENT_TYPE)
