"""Every failure as a status, a stable code and a message, and whether anything was written."""

from enum import StrEnum
from typing import Literal, Self

import msgspec
from msgspec import UNSET, Struct, UnsetType
from starlette.responses import Response

from quorumlog.protocol import errors


class ErrorCode(StrEnum):
    """What went wrong. Unlike the message, it does not change between versions."""

    BAD_REQUEST = "bad_request", 400
    REJECTED = "rejected", 400
    UNAUTHENTICATED = "unauthenticated", 401
    FORBIDDEN = "forbidden", 403
    NOT_FOUND = "not_found", 404
    TOPIC_NOT_FOUND = "topic_not_found", 404
    PARTITION_NOT_FOUND = "partition_not_found", 404
    GROUP_NOT_FOUND = "group_not_found", 404
    METHOD_NOT_ALLOWED = "method_not_allowed", 405
    TOO_SLOW = "too_slow", 408
    TOPIC_EXISTS = "topic_exists", 409
    POSITION_CONFLICT = "position_conflict", 409
    STALE_CHECKPOINT = "stale_checkpoint", 409
    TOO_LARGE = "too_large", 413
    POSITION_OUT_OF_RANGE = "position_out_of_range", 416
    PARTLY_WRITTEN = "partly_written", 424  # 207 would pass for success, and a 5xx invites a blind retry
    INTERNAL = "internal", 500
    UNAVAILABLE = "unavailable", 503
    OUTCOME_UNKNOWN = "outcome_unknown", 504

    status: int

    def __new__(cls, code: str, status: int) -> Self:
        member = str.__new__(cls, code)
        member._value_, member.status = code, status
        return member


Outcome = Literal["not_written", "partial", "unknown"]

_OUTCOMES: dict[ErrorCode, Outcome] = {
    ErrorCode.PARTLY_WRITTEN: "partial",
    ErrorCode.INTERNAL: "unknown",
    ErrorCode.OUTCOME_UNKNOWN: "unknown",
}


class Error(Struct):
    """`actual` comes with position_conflict, and `start` and `end` with position_out_of_range."""

    code: ErrorCode
    message: str
    outcome: Outcome
    actual: int | UnsetType = UNSET
    start: int | UnsetType = UNSET
    end: int | UnsetType = UNSET


class RecordAck(Struct, omit_defaults=True, gc=False):
    """`position` is null if the record's batch was skipped by the validator, is a `duplicate`, or failed."""

    partition: int
    position: int | None
    duplicate: bool = False


class FailedBatch(Struct):
    """`records` are the batch's places in the request, from 0."""

    partition: int
    records: list[int]
    error: Error


class ErrorBody(Struct):
    """An append that was sent to several partitions adds `acks`, one for each record, and the batches that `failed`."""

    error: Error
    acks: list[RecordAck] | UnsetType = UNSET
    failed: list[FailedBatch] | UnsetType = UNSET


class HttpRefusal(errors.QuorumlogError):
    """A failure that only HTTP has."""

    def __init__(self, code: ErrorCode, message: str) -> None:
        super().__init__(message)
        self.code = code


def error_of(cause: Exception) -> Error:
    def error(code: ErrorCode, cure: str = "", **details: int) -> Error:
        message = f"{cause}; {cure}" if cure else str(cause)
        return Error(code, message, _OUTCOMES.get(code, "not_written"), **details)

    match cause:
        case HttpRefusal():
            return error(cause.code)
        case errors.StaleCheckpoint():
            return error(ErrorCode.STALE_CHECKPOINT)
        case errors.TopicNotFound():
            return error(ErrorCode.TOPIC_NOT_FOUND, "over HTTP, GET and POST /v1/topics list and make topics")
        case errors.GroupNotFound():
            return error(ErrorCode.GROUP_NOT_FOUND, "over HTTP, GET /v1/groups lists them")
        case errors.TopicExists():
            return error(ErrorCode.TOPIC_EXISTS, "use it as it is, or choose another name")
        case errors.Unauthenticated():
            return error(ErrorCode.UNAUTHENTICATED, "over HTTP, send the header Authorization: Bearer TOKEN")
        case errors.Forbidden():
            return error(ErrorCode.FORBIDDEN)
        case errors.Rejected():
            return error(ErrorCode.REJECTED)
        case errors.PositionConflict():
            return error(ErrorCode.POSITION_CONFLICT, actual=cause.actual)
        case errors.PositionOutOfRange():
            return error(ErrorCode.POSITION_OUT_OF_RANGE, start=cause.start, end=cause.end)
        case errors.Unavailable():
            return error(ErrorCode.UNAVAILABLE, "send it again, and see GET /v1/status if this goes on")
        case errors.OutcomeUnknown():
            return error(ErrorCode.OUTCOME_UNKNOWN, "look before sending it again, unless it has a source or condition")
    return Error(ErrorCode.INTERNAL, "the server met a fault of its own: its log has the details", "unknown")


def json_response(body: object, status: int = 200) -> Response:
    challenge = {"www-authenticate": "Bearer"} if status == ErrorCode.UNAUTHENTICATED.status else None
    return Response(msgspec.json.encode(body), status, challenge, media_type="application/json")


def error_response(cause: Exception) -> Response:
    error = error_of(cause)
    return json_response(ErrorBody(error), error.code.status)
