"""Where the brokers live: on loopback, or each in a network namespace of its own."""

import os
import subprocess
import sys

from quorumlog.tools.local_cluster import free_ports

CLIENTS = 0  # stands for the clients' host where a broker's id is expected

_HOST_NAMESPACE = "CHAOS_HOST_NAMESPACE"


class Loopback:
    def __init__(self):
        self._ports = free_ports(250)

    def add(self, broker_id):
        """Make room for a broker. Returns its address, and what to put before a command to run it there."""
        return f"127.0.0.1:{self._ports[broker_id]}", []


def isolated():
    return os.environ.get(_HOST_NAMESPACE) not in (None, os.readlink("/proc/self/ns/net"))


def run_isolated(arguments, timeout_s):
    """Run Python in new network, mount and process namespaces, and return its exit status.

    When it ends, or this process does, even by SIGKILL, the kernel ends its descendants and frees all that they made.
    """
    command = ["setpriv", "--pdeathsig=KILL", "unshare", "--net", "--mount", "--pid", "--mount-proc", "--kill-child"]
    environment = os.environ | {_HOST_NAMESPACE: os.readlink("/proc/self/ns/net")}
    return subprocess.run([*command, sys.executable, *arguments], env=environment, timeout=timeout_s).returncode


class Namespaces:
    """This process's namespace has the clients and a bridge, with a veth to each broker's. No route leads out."""

    def __init__(self):
        assert isolated(), "this would change the host's network"
        _run("mount -t tmpfs chaos /run")  # so that `ip netns` keeps its names out of the host's
        _run("ip link add switch type bridge")
        _run(f"ip address add {_ip(CLIENTS)}/24 dev switch")
        _run("ip link set switch up")

    def add(self, broker_id):
        name = _namespace(broker_id)
        _run(f"ip netns add {name}")
        _run(f"ip link add {name} master switch up type veth peer name eth0 netns {name}")
        _run(f"ip -netns {name} address add {_ip(broker_id)}/24 dev eth0")
        _run(f"ip -netns {name} link set eth0 up")
        _run(f"ip -netns {name} link set lo up")
        return f"{_ip(broker_id)}:7460", ["ip", "netns", "exec", name]

    def cut(self, table, links, verdict="drop"):
        """Give `verdict` to each packet that arrives over one of `links`, which are (sender, receiver) pairs."""
        for receiver in {receiver for _, receiver in links}:
            senders = ", ".join(_ip(sender) for sender, to in links if to == receiver)
            rule = f"ip saddr {{ {senders} }} ip protocol tcp {verdict}"
            _nft(receiver, f"table ip {table} {{ chain input {{ type filter hook input priority 0; {rule}; }}; }}")

    def mend(self, table, links):
        for receiver in {receiver for _, receiver in links}:
            _nft(receiver, f"delete table ip {table}")


def _ip(host):
    return f"10.74.60.{host or 254}"


def _namespace(broker_id):
    return f"broker-{broker_id}"


def _nft(host, script):
    _run(("" if host == CLIENTS else f"ip netns exec {_namespace(host)} ") + "nft --file -", script)


def _run(command, script=""):
    subprocess.run(command.split(), input=script, text=True, check=True, timeout=60)
