"""Refuses what Fairlane's own routes would otherwise pass over: a parameter or a body they lack.

A filter that is ignored lists too much, and an ignored field does something other than was asked.
The other protocols' routes stay lenient, as their clients expect.
"""

import re
from collections.abc import Callable, Coroutine
from typing import Any, get_args, get_origin

from fastapi import Request, Response
from fastapi.datastructures import QueryParams
from fastapi.dependencies.utils import get_flat_params
from fastapi.params import Query

from ...schemas.errors import invalid
from .direct import DirectRoute

_OWN = re.compile(r"/admin/|/v1/(jobs|batches|files|queue|reports|usage)\b")
# Clients send `{}` or `null` for no body.
_EMPTY_BODY_BYTES = 4
_NO_QUERY = QueryParams()


class StrictRoute(DirectRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        if not _OWN.match(self.path):
            return handle
        extra = self.openapi_extra or {}
        may_repeat = {
            each.alias: any(get_origin(a) is list for a in get_args(each.field_info.annotation))
            for each in get_flat_params(self.dependant)
            if isinstance(each.field_info, Query)
        }
        # The route checks these itself, as `NAME[KEY]`.
        objects = tuple(
            each["name"] for each in extra.get("parameters", ()) if each["in"] == "query"
        )
        known = ", ".join(f"`{name}`" for name in (*may_repeat, *objects)) or "none"

        async def handle_strictly(request: Request) -> Response:
            query = request.query_params if request.scope["query_string"] else _NO_QUERY
            for name in (each for each in query if not each.startswith(objects)):
                if name not in may_repeat:
                    name = name[:100]
                    raise invalid(name, f"Unknown parameter `{name}`. This route takes {known}.")
                if not may_repeat[name] and len(set(query.getlist(name))) > 1:
                    raise invalid(name, f"`{name}` is given with two values, and takes only one.")
            size = int(request.headers.get("content-length", 0))
            if size > _EMPTY_BODY_BYTES and "requestBody" not in extra:
                raise invalid(None, "This route takes no body.")
            return await handle(request)

        return handle_strictly
