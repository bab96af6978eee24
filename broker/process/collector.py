"""Keeps Python's garbage collector from walking all of a broker's replicas.

A replica is some 200 objects that live as long as it does. With 10,000 replicas a full collection would hold the event
loop for most of an election timeout, and peers would take the broker for gone.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_OLDEST_GENERATION = 2
_MIN_NEW_REPLICAS = 500  # walking fewer takes too little time to matter


@contextmanager
def freezing_replicas(count_replicas: Callable[[], int]) -> Iterator[None]:
    """After a full collection that has met many new replicas, exempt all its survivors from later ones.

    A frozen replica that is deleted stays in memory, so everything is thawed once the number has fallen by half.
    """
    frozen = 0

    def on_collection(phase: str, details: dict[str, int]) -> None:
        nonlocal frozen
        if details["generation"] != _OLDEST_GENERATION:
            return
        replicas = count_replicas()
        if phase == "start" and 2 * replicas < frozen:
            gc.unfreeze()
            frozen = 0
        elif phase == "stop" and replicas >= frozen + _MIN_NEW_REPLICAS:
            gc.freeze()
            frozen = replicas

    gc.callbacks.append(on_collection)
    try:
        yield
    finally:
        gc.callbacks.remove(on_collection)
        if frozen:
            gc.unfreeze()
