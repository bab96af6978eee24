"""Checks each answer to an append at the moment when a replica gives it.

A client hears of it later. By then an entry that was acknowledged too early has nearly always committed.
"""

from collections import Counter
from contextlib import suppress
from functools import partial

from quorumlog import Rejected
from quorumlog.partitions.records.restoring import RestoreProposal
from quorumlog.protocol.batch import NO_PRODUCER, Envelope
from quorumlog.protocol.replies import Appended, Code, Failure

from .ledger import numbering
from .violation import Violation


class AnswerWatch:
    def __init__(self, replica, ledger, count):
        self._replica = replica
        self._ledger = ledger
        self._count = count
        self._unanswered = Counter()  # by numbering
        self._given_up = set()  # in a stall
        self._propose, replica.propose = replica.propose, self._watch_proposal

    def _watch_proposal(self, proposal):
        if self._ledger.holds_records and not proposal.internal and not isinstance(proposal, RestoreProposal):
            with suppress(Rejected):
                batch = numbering(envelope := Envelope.of(proposal.batch))
                if self._unanswered[batch] and envelope.producer_id != NO_PRODUCER:
                    self._count("repeat before the first answer")
                if batch in self._given_up and self._replica.leading:
                    self._count("repeat after a stall")
                self._unanswered[batch] += 1
                proposal.respond = partial(self._watch_answer, batch, proposal.respond)
        self._propose(proposal)

    def _watch_answer(self, batch, respond, reply):
        self._unanswered[batch] -= 1
        if self._replica.host.clock.process.alive:
            self._check(batch, reply)
        respond(reply)

    def _check(self, batch, reply):
        ledger, leading = self._ledger, self._replica.leading
        if isinstance(reply, Appended):
            if (batch, reply.kind, reply.position) not in ledger.outcomes:
                details = f"{self._replica.me} of {ledger.label} answers {reply}, which has not committed"
                raise Violation("an answer follows its commit", details)
            if not leading:
                self._count("append acknowledged once deposed")
        elif isinstance(reply, Failure) and reply.code == Code.INTERRUPTED:
            self._count("append given up in a stall" if leading else "append in flight when deposed")
            if leading:
                self._given_up.add(batch)
