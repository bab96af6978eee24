import gc
import weakref

import pytest

from quorumlog.broker.process.collector import freezing_replicas


class Cycle:
    def __init__(self):
        self.itself = self


@pytest.mark.parametrize(("before", "after", "collected"), [(100, 99, True), (1000, 500, False), (1000, 499, True)])
def test_many_replicas_are_frozen_until_half_of_them_are_gone(before, after, collected):
    replicas = [Cycle() for _ in range(before)]
    last = weakref.ref(replicas[-1])
    with freezing_replicas(replicas.__len__):
        gc.collect()
        del replicas[after:]
        gc.collect()
        assert (last() is None) == collected
    gc.collect()
    assert last() is None


def test_deleted_replicas_are_not_frozen_again_with_their_successors():
    replicas = [Cycle() for _ in range(600)]
    deleted = weakref.ref(replicas[0])
    with freezing_replicas(replicas.__len__):
        gc.collect(0)
        replicas.clear()
        gc.collect(0)
        replicas += [Cycle() for _ in range(600)]
        gc.collect(0)
        gc.collect()
        assert deleted() is None
