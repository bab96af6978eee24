"""Faults that destroy nothing. Each is a context manager that strikes some brokers, and undoes that on leaving."""

import itertools
from contextlib import contextmanager

from .network import CLIENTS

_tables = (f"cut{number}" for number in itertools.count())


@contextmanager
def kill(world, victims):
    world.note("kill", _ids(victims))
    for broker in victims:
        broker.kill()
    yield
    for broker in victims:
        broker.start()


@contextmanager
def pause(world, victims):
    world.note("pause", _ids(victims))
    for broker in victims:
        broker.pause()
    yield
    for broker in victims:
        broker.resume()


def split(world, victims):
    """Clients still reach both sides, so a deposed leader has the chance to mislead them."""
    return _cut(world, "split", _both_ways(_links_from(world, victims)))


def unplug(world, victims):
    links = _links_from(world, victims) + [(victim, CLIENTS) for victim in _ids(victims)]
    return _cut(world, "unplug", _both_ways(links))


def one_way(world, victims):
    links = _links_from(world, victims)
    return _cut(world, "one-way cut", world.random.choice([links, _reversed(links)]))


def one_link(world, victims):
    return _cut(world, "one link cut", _both_ways([world.random.choice(_links_from(world, victims))]))


def reset(world, victims):
    """To the others, this looks as if the victims had died."""
    return _cut(world, "reset", _both_ways(_links_from(world, victims)), "reject with tcp reset")


def lossy(world, victims):
    return _cut(world, "packet loss", _both_ways(_links_from(world, victims)), "numgen random mod 100 < 25 drop")


OF_PROCESSES = [kill, pause]
OF_LINKS = [split, unplug, one_way, one_link, reset, lossy]


@contextmanager
def _cut(world, name, links, verdict="drop"):
    world.note(name, " ".join(f"{sender or 'clients'}>{receiver or 'clients'}" for sender, receiver in links))
    table = next(_tables)
    world.network.cut(table, links, verdict)
    yield
    world.network.mend(table, links)


def _links_from(world, victims):
    return [(victim.id, other.id) for victim in victims for other in world.brokers.members if other not in victims]


def _both_ways(links):
    return links + _reversed(links)


def _reversed(links):
    return [(receiver, sender) for sender, receiver in links]


def _ids(brokers):
    return [broker.id for broker in brokers]
