"""The FastAPI application. Every error leaves it in the shape of its route's protocol."""

from http import HTTPStatus
from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from ..protocols.registry import adapter_at
from ..schemas.bodies.replies import ErrorReply
from ..schemas.errors import (
    BrokerUnavailable,
    PartitionUnavailable,
    RecordTooLarge,
    Refusal,
    StartOver,
    invalid,
)
from .http.direct import DirectRouter
from .http.open_requests import OpenRequestMiddleware, OpenRequests
from .http.outgoing import error_response
from .http.root_path import route_path
from .http.strict import StrictRoute


def create_app(open_requests: OpenRequests) -> FastAPI:
    """Add routes straight to it, since an included router is slow to match."""
    # Its /docs loads nothing from the internet.
    app = FastAPIOffline(
        title="Fairlane",
        summary="Chat, background jobs and offline reports on the same GPUs.",
        version=version("fairlane"),
        redoc_url=None,
        # It would look for a provider at each request, and could record prompts.
        telemetry={"tracing": False, "metrics": False, "logs": False},
        responses={
            "4XX": {"model": ErrorReply, "description": "The request is at fault."},
            "5XX": {"model": ErrorReply, "description": "The job was refused or did not complete."},
        },
    )
    app.router.route_class = StrictRoute
    expected = (Refusal, BrokerUnavailable, StartOver)
    expected += (RequestValidationError, HTTPException, ClientDisconnect)
    for kind in (*expected, Exception):
        app.add_exception_handler(kind, _answer)
    # Middleware is built at the first request, when all routes are there.
    app.add_middleware(DirectRouter, app.routes, expected, _answer)
    app.add_middleware(OpenRequestMiddleware, open_requests)
    return app


async def _answer(request: Request, error: Exception) -> Response:
    headers = error.headers if isinstance(error, HTTPException) else None
    return error_response(adapter_at(route_path(request.scope)), _refusal(request, error), headers)


def _refusal(request: Request, error: Exception) -> Refusal:
    match error:
        case Refusal():
            return error
        case RecordTooLarge():
            return error.refusal()
        case PartitionUnavailable():
            return Refusal(503, "not_ready", f"Try again: {error}.", retry_after_s=1)
        case BrokerUnavailable():
            message = f"The broker is unavailable: {error}."
            return Refusal(503, "broker_unavailable", message, retry_after_s=2)
        case StartOver():
            message = "The server is rebuilding its view of the jobs."
            return Refusal(503, "not_ready", message, retry_after_s=2)
        case RequestValidationError():
            problem = error.errors()[0]
            name = str(problem["loc"][-1])
            return invalid(name, f"`{name}`: {problem['msg']}.")
        case HTTPException():
            status = HTTPStatus(error.status_code)
            message = f"{status.phrase}: {request.method} {request.url.path[:200]}"
            return Refusal(status, status.name.lower(), message)
        case ClientDisconnect():
            return invalid(None, "The body was cut short.")
        case _:
            return Refusal(500, "internal_error", "The server failed; see its log.")
