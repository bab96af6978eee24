"""Priority decides who campaigns first and who gets leadership by transfer. A stopping replica does neither."""

import pytest

from quorumlog.partitions.raft.messages import AppendEntries, RequestVote, TimeoutNow

from .harness import Group


def test_preferred_voter_of_a_new_group_leads_without_waiting():
    _, _, c = group = Group("ABC", priorities="CAB")
    group.settle()
    assert c.leading


@pytest.mark.parametrize("seed", range(10))
def test_next_in_priority_succeeds_a_lost_leader(seed, quiescence):
    a, _, _, d, _ = group = Group("ABCDE", priorities="ADBEC", seed=seed, quiescence=quiescence)
    group.run(0.25)
    group.crash(a)
    group.run_until(lambda: group.leader, within_s=2)
    assert (group.leader, d.term) == (d, 2)


def test_priority_never_wins_a_vote_for_an_old_log(quiescence):
    a, _, c = group = Group("ABC", only="AC", priorities="ABC", logs={"C": [1, 1]}, quiescence=quiescence)
    group.run(10)
    assert list(group.checks.leaders.values()) == [c, a]
    assert a.terms[:2] == [1, 1]


def test_replicas_that_campaign_at_once_give_way_to_the_higher_priority():
    _, b, c = group = Group("ABC", only="BC", priorities="ACB")
    with group.intercept(RequestVote) as requests:
        group.run_until(lambda: b.role == c.role == "pre-candidate")
        group.settle()
    group.replay(requests.caught)
    group.settle()
    assert (group.leader, c.term) == (c, 1)


def b_leads_in_place_of_a(voters="ABC", **settings):
    a, b, *_ = group = Group(voters, priorities=voters, **settings)
    group.run(0.25)
    group.crash(a)
    group.run(5)
    b.propose(b"missed")
    group.run(0.25)
    return group


def test_leadership_goes_back_to_the_preferred_voter_once_it_has_caught_up(quiescence):
    a, b, _ = group = b_leads_in_place_of_a(quiescence=quiescence)
    with group.intercept(AppendEntries, to=a):
        group.restart(a)
        assert not group.run(3, until=lambda: not b.leading.accepts_proposals)
    group.run(0.5)
    assert (group.leader, a.applied[-2].batches) == (a, [b"missed"])
    group.run(10)
    assert (group.leader, a.term) == (a, 3)


def test_preferred_learner_is_not_given_leadership(quiescence):
    a, *_ = group = Group("ABC", learners="X", priorities="XABC", quiescence=quiescence)
    group.run(10)
    assert (group.leader, a.term, group.sent(TimeoutNow)) == (a, 1, [])


def test_change_of_priorities_moves_leadership_at_once(quiescence):
    a, b, c = group = Group("ABC", priorities="ABC", quiescence=quiescence)
    group.run(0.25)
    for replica in group:
        replica.do(replica.raft.set_priorities, (c.broker, b.broker, a.broker))
    group.settle()
    assert c.leading


def test_new_leader_does_not_transfer_back_while_its_priorities_may_be_stale(quiescence):
    a, b, c = group = Group("ABC", priorities="ABC", quiescence=quiescence)
    group.run(0.25)
    a.do(a.raft.set_priorities, (c.broker, b.broker, a.broker))
    group.run(0.5)
    assert (group.leader, c.term) == (c, 2)


def test_transfers_back_that_fail_are_tried_less_and_less_often(quiescence):
    a, b, _ = group = b_leads_in_place_of_a(quiescence=quiescence)
    with group.intercept(TimeoutNow) as orders:
        group.restart(a)
        group.run(30)
    assert (len(orders.caught), group.leader) == (4, b)
    group.run_until(lambda: a.leading)


def test_preferred_voter_is_passed_over_until_it_can_reach_a_majority():
    a, b, c, d, e = group = b_leads_in_place_of_a("ABCDE", quiescence=True)
    group.cut(a, c, d, e)
    group.restart(a)
    group.run(20)
    assert (group.leader, b.term, a.leader) == (b, 2, b)
    group.heal()
    group.run_until(lambda: a.leading, within_s=1)


def test_target_that_has_just_lost_its_majority_does_not_campaign():
    a, b, c, d, e = group = Group("ABCDE", quiescence=True)
    group.elect(a)
    group.cut(b, c, d, e)
    a.transfer(b)
    group.settle()
    assert (b.term, a.leading.accepts_proposals) == (1, True)


def begin_shutdown(*replicas):
    for replica in replicas:
        replica.do(replica.raft.begin_shutdown)


def test_stopping_leader_transfers_leadership_at_once_and_never_leads_again(quiescence):
    a, _, c = group = Group("ABC", priorities="ACB", quiescence=quiescence)
    group.run(0.25)
    index = a.propose()
    begin_shutdown(a)
    group.settle()
    assert c.leading and a.commit_index >= index
    group.run(10)
    assert (group.leader, c.term, len(group.sent(TimeoutNow))) == (c, 2, 1)


def test_stopping_leader_passes_over_a_stopping_successor(quiescence):
    a, b, c = group = Group("ABC", priorities="ABC", quiescence=quiescence)
    group.run(0.25)
    begin_shutdown(b, a)
    group.settle()
    assert (group.leader, c.term) == (c, 2)


def test_stopping_leader_passes_over_a_successor_that_lags(quiescence):
    a, b, c = group = Group("ABC", priorities="ABC", quiescence=quiescence)
    group.run(0.25)
    b.disk.writes.held = True
    a.propose()
    group.run(0.25)
    begin_shutdown(a)
    group.settle()
    assert c.leading


@pytest.mark.parametrize("voters", ["A", "ABC"])
def test_stopping_leader_with_no_successor_keeps_serving(voters, quiescence):
    a, *others = group = Group(voters, priorities=voters, quiescence=quiescence)
    group.run(0.25)
    begin_shutdown(*others, a)
    group.run(3)
    index = a.propose()
    group.settle()
    assert (a.term, a.commit_index) == (1, index)


def test_stopping_follower_votes_but_does_not_campaign(quiescence):
    a, b, c = group = Group("ABC", priorities="ABC", quiescence=quiescence)
    group.run(0.25)
    begin_shutdown(b)
    group.crash(a)
    group.run(5)
    assert (group.leader, b.vote, group.sent(RequestVote, sender=b)) == (c, c.member, [])


def test_stopping_candidate_withdraws():
    a, *_ = Group("ABC", only="A", priorities="ABC")
    assert a.role == "pre-candidate"
    begin_shutdown(a)
    assert a.role == "follower"
