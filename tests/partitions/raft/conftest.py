import pytest

pytest.register_assert_rewrite("tests.partitions.raft.harness")


@pytest.fixture(params=[False, True], ids=["heartbeats", "quiescence"])
def quiescence(request):
    return request.param
