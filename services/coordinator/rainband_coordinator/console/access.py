"""Who may use the console: signing in, and refusing requests that other sites make."""

import re
import time

from aiohttp import web
from aiohttp.typedefs import Handler

from rainband.rpc import passes
from rainband.security import offered_token
from rainband_coordinator.accounts import identity
from rainband_coordinator.console.rendering import fields_of, page, see_other, shown_to
from rainband_coordinator.decide.callers import ADMIN, PEOPLE, Caller
from rainband_coordinator.operate.coordinator import Coordinator
from rainband_coordinator.store.database.accounts import Kind, Secret

_OPEN = ("/", "/sign-in", "/sign-out", "/static")
_OWN_PATH = re.compile(r"/[a-z][\x21-\x7e]*")
"""Where signing in may lead. `//host` and `/\\host` would be other sites."""


class Access:
    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/", self._open_link),
            web.get("/sign-in", self._open_link),
            web.post("/sign-in", self._sign_in),
            web.post("/sign-out", self._sign_out),
        ]

    @web.middleware
    async def guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        # No other site can make a browser send that header.
        header = [("authorization", request.headers.get("Authorization", ""))]
        caller = self._person_with(offered_token(header))
        if not (caller or request.method in ("GET", "HEAD") or _is_from_our_page(request)):
            raise web.HTTPForbidden(text="This request did not come from the console's own pages.")
        caller = caller or identity.in_session(self._coordinator, _session(request))
        resource = request.match_info.route.resource
        if not (caller or (resource is not None and resource.canonical in _OPEN)):
            return await _ask_for_token(request.raw_path)
        with shown_to(caller):
            return await handler(request)

    async def _open_link(self, request: web.Request) -> web.Response:
        key = request.query.get("key", "")
        if self._use_up(key):
            return self._admit(request, ADMIN, "/runs")
        if identity.in_session(self._coordinator, _session(request)):
            return see_other("/runs")
        complaint = "That link has been used, has run out, or is not whole."
        return await _ask_for_token("/runs", complaint if key else "")

    def _use_up(self, key: str) -> bool:
        """A link stays in the browser's history, where the next person would find it."""
        coordinator, now = self._coordinator, time.time()
        accounts = coordinator.database.accounts
        if not passes.is_valid(key, coordinator.token, now) or accounts.look_up(key.encode()):
            return False
        used = Secret(Kind.USED_LINK, ADMIN, now + passes.SECONDS)
        coordinator.commit(lambda: accounts.put(key.encode(), used, now))
        return True

    async def _sign_in(self, request: web.Request) -> web.Response:
        fields = await fields_of(request)
        wanted = fields.get("next", "")
        wanted = wanted if _OWN_PATH.fullmatch(wanted) else "/runs"
        if person := self._person_with(fields.get("token", "").strip()):
            return self._admit(request, person.name, wanted)
        return await _ask_for_token(wanted, "That is not the token of anyone on this cluster.")

    async def _sign_out(self, request: web.Request) -> web.Response:
        identity.close_session(self._coordinator, _session(request))
        response = see_other("/")
        response.del_cookie(_cookie(request))
        return response

    def _admit(self, request: web.Request, user: str, path: str) -> web.Response:
        identity.close_session(self._coordinator, _session(request))
        response = see_other(path)
        response.set_cookie(
            _cookie(request),
            identity.open_session(self._coordinator, user),
            max_age=identity.SESSION_SECONDS,
            httponly=True,
            samesite="Lax",
            secure=request.secure,
        )
        return response

    def _person_with(self, token: str) -> Caller | None:
        caller = identity.identify(self._coordinator, token)
        return caller if caller and caller.role in PEOPLE else None


def _session(request: web.Request) -> str:
    return request.cookies.get(_cookie(request), "")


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
