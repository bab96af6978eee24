"""SASL PLAIN. The password is a token, and the user's name is not looked at."""

from quorumlog.protocol.errors import Unauthenticated

from .errors import KafkaError, KafkaRefusal
from .session import KafkaSession
from .wire import Message, Response

_PLAIN = "PLAIN"
_NOT_PLAIN = "SASL PLAIN takes a user's name, and a token as the password"


class Sasl:
    """One connection's SASL exchange. Any failure closes the connection after the response."""

    def __init__(self, session: KafkaSession) -> None:
        self._session = session
        self._begun = False

    async def handshake(self, request: Message, version: int) -> Response:
        self._begun = request.mechanism == _PLAIN and version > 0  # after version 0, what follows has no header
        if self._begun:
            return {"mechanisms": [_PLAIN]}
        self._session.close_reason = "it asked for SASL other than PLAIN as Kafka 1.0 has it"
        code = KafkaError.UNSUPPORTED_SASL_MECHANISM if version > 0 else KafkaError.UNSUPPORTED_VERSION
        return {"error_code": code, "mechanisms": [_PLAIN]}

    async def authenticate(self, request: Message, version: int) -> Response:
        session, begun, self._begun = self._session, self._begun, False
        parts = str(request.auth_bytes, "utf-8", "replace").split("\0")
        try:
            if not begun:
                raise KafkaRefusal(KafkaError.ILLEGAL_SASL_STATE, "SaslHandshake must come first")
            if len(parts) != 3:
                raise KafkaRefusal(KafkaError.SASL_AUTHENTICATION_FAILED, _NOT_PLAIN)
            try:
                session.admit(await session.service.admit(parts[2]))
            except Unauthenticated as error:
                raise KafkaRefusal(KafkaError.SASL_AUTHENTICATION_FAILED, str(error)) from None
        except KafkaRefusal as refusal:
            session.close_reason = str(refusal)
            return refusal.fields()
        return {"error_message": None}
