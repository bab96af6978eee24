"""Every listener's way in, and the one place where rights are checked."""

from ..protocol.replies import Code, Failure, Respond
from ..protocol.requests import Request
from .router import Routed, Router
from .rules import RULES


class Caller:
    """Whoever is at the other end of one connection. It lives on the gateway's event loop."""

    def __init__(self, router: Router, *, forwarded: bool = False) -> None:
        self._router = router
        self._forwarded = forwarded

    def route(self, request: Request, respond: Respond) -> Routed:
        """`respond` is called once, perhaps before this returns. A lack of rights is a Failure like any other."""
        if type(request) not in RULES:
            respond(Failure(Code.FORBIDDEN, f"no rule says who may ask for {type(request).__name__}"))
            return Routed(self._router, request, respond, may_forward=False)
        return self._router.route(request, respond, forwarded=self._forwarded)
