"""Calls the busiest routes past FastAPI's router and solver, which cost more than they do."""

from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any, TypeVar

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette.routing import BaseRoute
from starlette.types import ASGIApp, Receive, Scope, Send

from .root_path import route_path

_Endpoint = TypeVar("_Endpoint", bound=Callable[..., Awaitable[Response]])


def direct(endpoint: _Endpoint) -> _Endpoint:
    """Marks an endpoint that takes only `request`, its path and optional single parameters."""
    vars(endpoint)["is_direct"] = True
    return endpoint


class DirectRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        if not hasattr(self.endpoint, "is_direct"):
            return super().get_route_handler()
        fields = [("query_params", each) for each in self.dependant.query_params]
        fields += [("headers", each) for each in self.dependant.header_params]

        async def handle(request: Request) -> Response:
            arguments = dict(request.path_params)
            for place, field in fields:
                if (given := getattr(request, place).get(field.alias)) is not None:
                    arguments[field.name], errors = field.validate(given, loc=(field.alias,))
                    if errors:
                        raise RequestValidationError(errors)
            return await self.endpoint(request, **arguments)

        return handle


class DirectRouter:
    """Middleware that serves the `direct` routes. Their `expected` errors go to `answer`."""

    def __init__(
        self,
        app: ASGIApp,
        routes: Iterable[BaseRoute],
        expected: tuple[type[Exception], ...],
        answer: Callable[[Request, Exception], Awaitable[Response]],
    ) -> None:
        self._app, self._expected, self._answer = app, expected, answer
        self._routes = [
            (each.methods or (), each.path_regex, each.get_route_handler())
            for each in routes
            if isinstance(each, DirectRoute) and hasattr(each.endpoint, "is_direct")
        ]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        method, path = scope["method"], route_path(scope)
        for methods, pattern, handle in self._routes:
            if method in methods and (match := pattern.match(path)):
                scope["path_params"], request = match.groupdict(), Request(scope, receive, send)
                try:
                    response = await handle(request)
                except self._expected as error:
                    response = await self._answer(request, error)
                return await response(scope, receive, send)
        return await self._app(scope, receive, send)
