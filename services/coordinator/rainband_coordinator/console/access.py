"""Who may use the console: signing in, and refusing requests that other sites make."""

import re
import time

from aiohttp import web
from aiohttp.typedefs import Handler

from rainband.rpc import passes
from rainband.security import Security
from rainband_coordinator.console.rendering import fields_of, page, see_other

_OPEN = ("/", "/sign-in", "/sign-out", "/static")
_OWN_PATH = re.compile(r"/[a-z][\x21-\x7e]*")
"""Where signing in may lead. `//host` and `/\\host` would be other sites."""


class Access:
    def __init__(self, security: Security) -> None:
        self._security = security
        self._token = security.find_token() or ""

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/", self._open_link),
            web.get("/sign-in", self._open_link),
            web.post("/sign-in", self._sign_in),
            web.post("/sign-out", self._sign_out),
        ]

    @web.middleware
    async def guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if self._is_token(request.headers.get("Authorization", "")):
            return await handler(request)  # no other site can make a browser send that header
        if request.method not in ("GET", "HEAD") and not _is_from_our_page(request):
            raise web.HTTPForbidden(text="This request did not come from the console's own pages.")
        resource = request.match_info.route.resource
        is_open = resource is not None and resource.canonical in _OPEN
        if is_open or self._has_session(request):
            return await handler(request)
        return await _ask_for_token(request.raw_path)

    async def _open_link(self, request: web.Request) -> web.Response:
        key = request.query.get("key", "")
        if passes.is_valid(key, self._token, passes.LINK, time.time()):
            return self._admit(request, "/runs")
        if self._has_session(request):
            return see_other("/runs")
        return await _ask_for_token(
            "/runs", "That link has run out, or is not whole." if key else ""
        )

    async def _sign_in(self, request: web.Request) -> web.Response:
        fields = await fields_of(request)
        wanted = fields.get("next", "")
        wanted = wanted if _OWN_PATH.fullmatch(wanted) else "/runs"
        if self._is_token(f"Bearer {fields.get('token', '').strip()}"):
            return self._admit(request, wanted)
        return await _ask_for_token(wanted, "That is not this cluster's token.")

    async def _sign_out(self, request: web.Request) -> web.Response:
        response = see_other("/")
        response.del_cookie(_cookie(request))
        return response

    def _admit(self, request: web.Request, path: str) -> web.Response:
        response = see_other(path)
        response.set_cookie(
            _cookie(request),
            passes.issue(self._token, passes.SESSION, time.time()),
            max_age=passes.SESSION.seconds,
            httponly=True,
            samesite="Lax",
            secure=request.secure,
        )
        return response

    def _is_token(self, authorization: str) -> bool:
        return self._security.admits([("authorization", authorization)])

    def _has_session(self, request: web.Request) -> bool:
        offered = request.cookies.get(_cookie(request), "")
        return passes.is_valid(offered, self._token, passes.SESSION, time.time())


def _cookie(request: web.Request) -> str:
    """Cookies are shared between ports, and one host may have several consoles."""
    port = re.search(r":(\d+)$", request.host, re.ASCII)
    return f"rainband-{port[1]}" if port else "rainband"


def _is_from_our_page(request: web.Request) -> bool:
    """SameSite is not enough: it takes another port of this host for the same site."""
    if site := request.headers.get("Sec-Fetch-Site"):  # sent only over TLS, or to localhost
        return site == "same-origin"
    return request.headers.get("Origin", "").partition("://")[2] == request.host


async def _ask_for_token(wanted: str, complaint: str = "") -> web.Response:
    response = await page("sign_in", status=401, next=wanted, complaint=complaint)
    response.headers["WWW-Authenticate"] = "Bearer"
    return response
