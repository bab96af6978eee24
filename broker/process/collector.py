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
    """After a collection, if there are many new replicas, exempt all that is left from later collections.

    A frozen replica that is deleted stays in memory, so everything is thawed once the number has fallen by half.
    Nothing is frozen again until a full collection has then freed them.
    """
    frozen, thawed = 0, False

    def on_collection(phase: str, details: dict[str, int]) -> None:
        nonlocal frozen, thawed
        replicas = count_replicas()
        if phase == "start" and 2 * replicas < frozen:
            gc.unfreeze()
            frozen, thawed = 0, True
        elif phase == "stop":
            thawed &= details["generation"] != _OLDEST_GENERATION
            if not thawed and replicas >= frozen + _MIN_NEW_REPLICAS:
                gc.freeze()
                frozen = replicas

    gc.callbacks.append(on_collection)
    try:
        yield
    finally:
        gc.callbacks.remove(on_collection)
        if frozen:
            gc.unfreeze()
