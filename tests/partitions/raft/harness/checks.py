"""What must hold after every step of every test."""

from quorumlog.partitions.raft.messages import AppendAccepted, RequestVote, VoteReply


class Checks:
    def __init__(self):
        self.leaders = {}  # by term
        self.committed = {}  # by index: the entry, and the term in which it was first applied
        self._stored = {}  # by index and term: the entry, and the term of the one before it

    def on_stored(self, log, entries):
        """If equal index and term imply an equal entry and predecessor, they imply an equal prefix."""
        for entry in entries:
            found = (entry, log.term_at(entry.index - 1))
            assert self._stored.setdefault((entry.index, entry.term), found) == found, "logs do not match"

    def on_applied(self, replica, entries):
        for index, entry in enumerate(entries, replica.applied_index + 1):
            assert entry.index == index, f"{replica} applied entries out of order"
            first, _ = self.committed.setdefault(index, (entry, replica.term))
            assert first == entry, f"{replica} applied a different entry at {index}"

    def on_sent(self, replica, message):
        disk = replica.disk
        if isinstance(message, VoteReply) and message.granted and not message.pre_vote:
            assert disk.term == message.term and disk.vote is not None, f"{replica} gave a vote that is not on disk"
        if isinstance(message, RequestVote) and not message.pre_vote:
            assert (disk.term, disk.vote) == (message.term, replica.member), f"{replica} campaigned in an unsaved term"
        if isinstance(message, AppendAccepted):
            assert message.match_index <= disk.log.last_index, f"{replica} acknowledged entries that are not on disk"

    def after_step(self, replica):
        assert replica.raft.deadline_s > replica.group.now_s, f"{replica} would wake again at once"
        assert replica.applied_index == replica.commit_index
        assert replica.raft.log.last_index == replica.log.last_index
        if not replica.leading:
            return
        assert self.leaders.setdefault(replica.term, replica) is replica, f"two leaders in term {replica.term}"
        for index, (entry, term) in self.committed.items():
            if term < replica.term and index > replica.commit_index:
                assert replica.log.term_at(index) == entry.term, f"leader {replica} lacks committed entry {index}"
