"""The entry point for requests from every listener, and the only place where rights are checked."""

from collections.abc import Set
from functools import partial

from msgspec.structs import replace

from quorumlog.config.credentials import Credentials
from quorumlog.config.grants import Grant, Right
from quorumlog.protocol.replies import Code, Failure, Reply, Respond
from quorumlog.protocol.requests import Fetch, Locate, Request

from .request_table import REQUEST_TABLE
from .rights import Rights
from .router import Routed, Router
from .views import view_for

_WITHDRAWN = Failure(Code.UNAUTHENTICATED, "the token has been taken out of the brokers' token file")


class Caller:
    """The client at the other end of one connection. Use it only on the gateway's event loop.

    This base class has every right. It serves clusters without tokens, and brokers that forward: a request is checked
    once, where it enters the cluster.
    """

    def __init__(self, router: Router, *, forwarded: bool = False) -> None:
        self.monitors = True
        self._router = router
        self._forwarded = forwarded

    @property
    def features(self) -> Set[str]:
        """The features that are on in the cluster."""
        return self._router.backend.features

    @property
    def outdated(self) -> bool:
        """Whether to close the connection: its token was revoked, or gained or lost `monitor` since it connected."""
        return False

    def route(self, request: Request, respond: Respond) -> Routed:
        """`respond` is called once, perhaps before this returns. A lack of rights is a Failure like any other."""
        if type(request) not in REQUEST_TABLE:
            refusal = Failure(Code.FORBIDDEN, f"no rule says who may ask for {type(request).__name__}")
            return self._refuse(request, respond, refusal)
        return self._router.route(request, respond, forwarded=self._forwarded)

    def _refuse(self, request: Request, respond: Respond, refusal: Failure) -> Routed:
        respond(refusal)
        return Routed(self._router, request, respond, may_forward=False)


class TokenCaller(Caller):
    """A client with a token. Rights are looked up per request, so edits to the token file affect open connections."""

    def __init__(self, router: Router, credentials: Credentials, key: bytes) -> None:
        super().__init__(router)
        self._credentials = credentials
        self._key = key
        self.monitors = bool((grant := self._grant()) and grant.monitors)

    @property
    def outdated(self) -> bool:
        return (grant := self._grant()) is None or grant.monitors != self.monitors

    def route(self, request: Request, respond: Respond) -> Routed:
        if isinstance(grant := self._grant_for(request), Failure):
            return self._refuse(request, respond, grant)
        if isinstance(request, Locate) and not grant.allows(Right.WRITE, request.topic):
            request = replace(request, create=False)
        if isinstance(request, Fetch) and request.wait:
            respond = partial(self._push, request, respond)
        elif not grant.rules_cluster:
            respond = partial(_respond_with_view, Rights(grant, self._router.backend.topic_name), request, respond)
        return super().route(request, respond)

    def _push(self, request: Fetch, respond: Respond, reply: Reply) -> None:
        """Check the rights again before answering a long poll, since they may have been revoked while it waited."""
        grant = self._grant_for(request)
        respond(grant if isinstance(grant, Failure) else reply)

    def _grant_for(self, request: Request) -> Grant | Failure:
        if (grant := self._grant()) is None:
            return _WITHDRAWN
        if grant.rules_cluster or (row := REQUEST_TABLE.get(type(request))) is None:  # `Caller` refuses that
            return grant
        return row.check_rights(Rights(grant, self._router.backend.topic_name), request) or grant

    def _grant(self) -> Grant | None:
        keyring = self._credentials.keyring
        return keyring.grants.get(self._key) if keyring else None


def _respond_with_view(rights: Rights, request: Request, respond: Respond, reply: Reply) -> None:
    respond(view_for(rights, request, reply))
