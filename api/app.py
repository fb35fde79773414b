"""The FastAPI application. Every error leaves it in OpenAI's shape."""

from http import HTTPStatus
from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from ..protocols.responses.routes import add_response_routes
from ..schemas.errors import BrokerUnavailable, RecordTooLarge, Refusal, StartOver, invalid
from ..schemas.replies import ErrorReply
from .http.incoming import Door
from .http.open_requests import OpenRequestMiddleware
from .http.outgoing import error_response
from .openapi import complete_document
from .routes.admin import add_admin_routes
from .routes.batches import add_batch_routes
from .routes.controls import add_control_routes
from .routes.dashboard import add_dashboard_routes
from .routes.files import add_file_routes
from .routes.inference import add_openai_routes
from .routes.jobs import add_job_routes
from .routes.timeline import add_timeline_routes
from .routes.tokens import add_token_routes


def create_app(door: Door) -> FastAPI:
    app = FastAPI(
        title="Fairlane",
        summary="Chat, background jobs and offline reports on the same GPUs.",
        version=version("fairlane"),
        redoc_url=None,
        responses={
            "4XX": {"model": ErrorReply, "description": "The request is at fault."},
            "5XX": {"model": ErrorReply, "description": "The job was refused or did not complete."},
        },
    )
    # Routes go straight on the app, since an included router is slow to match.
    groups = (add_openai_routes, add_job_routes, add_response_routes, add_token_routes)
    operating = (add_admin_routes, add_control_routes, add_timeline_routes)
    for add_routes in (*groups, add_file_routes, add_batch_routes, *operating):
        add_routes(app, door)
    add_dashboard_routes(app)
    expected = (Refusal, BrokerUnavailable, RequestValidationError, HTTPException, ClientDisconnect)
    for kind in (*expected, StartOver, Exception):
        app.add_exception_handler(kind, _answer)
    app.add_middleware(OpenRequestMiddleware, door.visits)
    complete_document(app)
    return app


async def _answer(request: Request, error: Exception) -> Response:
    match error:
        case Refusal():
            return error_response(error)
        case RecordTooLarge():
            return error_response(error.refusal())
        case BrokerUnavailable():
            message = f"The broker is unavailable: {error}."
            return error_response(Refusal(503, "broker_unavailable", message, retry_after_s=2))
        case StartOver():
            message = "The server is rebuilding its view of the jobs."
            return error_response(Refusal(503, "not_ready", message, retry_after_s=2))
        case RequestValidationError():
            problem = error.errors()[0]
            name = str(problem["loc"][-1])
            return error_response(invalid(name, f"`{name}`: {problem['msg']}."))
        case HTTPException():
            status = HTTPStatus(error.status_code)
            message = f"{status.phrase}: {request.method} {request.url.path[:200]}"
            return error_response(Refusal(status, status.name.lower(), message), error.headers)
        case ClientDisconnect():
            return error_response(invalid(None, "The body was cut short."))
        case _:
            return error_response(Refusal(500, "internal_error", "The server failed; see its log."))
