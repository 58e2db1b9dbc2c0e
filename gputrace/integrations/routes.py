"""Name each request by the route template that Starlette, FastAPI, Flask or Django matched."""

import functools
from typing import Any

from gputrace.integrations import api


def install_starlette(routing: Any, hooks: api.Hooks) -> None:
    hooks.patch(routing.Route, "handle", lambda handle: _noted_handle(handle, hooks, is_mount=False))
    hooks.patch(routing.Mount, "handle", lambda handle: _noted_handle(handle, hooks, is_mount=True))


def install_fastapi(routing: Any, hooks: api.Hooks) -> None:
    if "handle" in vars(routing.APIRoute):
        hooks.patch(routing.APIRoute, "handle", lambda handle: _noted_handle(handle, hooks, is_mount=False))


def _noted_handle(handle: Any, hooks: api.Hooks, is_mount: bool) -> Any:
    @functools.wraps(handle)
    async def noted(self: Any, scope: Any, *args: Any, **kwargs: Any) -> Any:
        if (request := api.current_request()) is not None:
            try:
                template = _as_included(self, scope).path_format
                request.set_route(template.removesuffix("/{path}") if is_mount else template, is_mount)
            except Exception as error:
                hooks.stand_down_for(error)
        return await handle(self, scope, *args, **kwargs)

    return noted


def _as_included(route: Any, scope: Any) -> Any:
    """The route with the prefixes of the routers that include it, which later versions of FastAPI keep apart."""
    included = scope["fastapi"].get("effective_route_context") if "fastapi" in scope else None
    if included is None or included.original_route is not route:
        return route
    return included.starlette_route or included


def install_werkzeug(module: Any, hooks: api.Hooks) -> None:
    def make(match: Any) -> Any:
        @functools.wraps(match)
        def noted(*args: Any, **kwargs: Any) -> Any:
            found = match(*args, **kwargs)
            if kwargs.get("return_rule") and (request := api.current_request()) is not None:  # as Flask asks
                with hooks.expecting_shape():
                    request.set_route(found[0].rule)
            return found

        return noted

    hooks.patch(module.MapAdapter, "match", make)


def install_django(module: Any, hooks: api.Hooks) -> None:
    def make(resolve_request: Any) -> Any:
        @functools.wraps(resolve_request)
        def noted(*args: Any, **kwargs: Any) -> Any:
            found = resolve_request(*args, **kwargs)
            if (request := api.current_request()) is not None:
                with hooks.expecting_shape():
                    request.set_route("/" + found.route.removeprefix("^"))
            return found

        return noted

    hooks.patch(module.BaseHandler, "resolve_request", make)
