"""SASL PLAIN. The password is a token, and the user's name is not looked at."""

from ...protocol.errors import Unauthenticated
from .errors import Error, Refusal
from .session import Session
from .wire import Message, Response

_PLAIN = "PLAIN"
_NOT_PLAIN = "SASL PLAIN takes a user's name, and a token as the password"


class Sasl:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._begun = False

    async def handshake(self, request: Message, version: int) -> Response:
        self._begun = request.mechanism == _PLAIN and version > 0  # after version 0, what follows has no header
        if self._begun:
            return {"mechanisms": [_PLAIN]}
        self._session.farewell = "it asked for SASL other than PLAIN as Kafka 1.0 has it"
        code = Error.UNSUPPORTED_SASL_MECHANISM if version > 0 else Error.UNSUPPORTED_VERSION
        return {"error_code": code, "mechanisms": [_PLAIN]}

    async def authenticate(self, request: Message, version: int) -> Response:
        session, begun, self._begun = self._session, self._begun, False
        parts = str(request.auth_bytes, "utf-8", "replace").split("\0")
        try:
            if not begun:
                raise Refusal(Error.ILLEGAL_SASL_STATE, "SaslHandshake must come first")
            if len(parts) != 3:
                raise Refusal(Error.SASL_AUTHENTICATION_FAILED, _NOT_PLAIN)
            try:
                session.admit(await session.service.admit(parts[2]))
            except Unauthenticated as error:
                raise Refusal(Error.SASL_AUTHENTICATION_FAILED, str(error)) from None
        except Refusal as refusal:
            session.farewell = str(refusal)
            return refusal.fields()
        return {"error_message": None}
