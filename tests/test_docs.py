"""The manual's examples work as they are written.

A page's fenced blocks run in order, in one directory, against one cluster. A `python` block that begins with a comment
naming a file is saved as that file, and any other is run. An `sh` block is run. A `text` block is what the block before
it prints.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from quorumlog import Client
from quorumlog.tools.local_cluster import ProcessCluster
from tests.processes.support import MAX_WAIT_S, check_logs

CHECKOUT = Path(__file__).parents[1]

BLOCK = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
FILE_NAME = re.compile(r"# (\w+\.py)\n")
# Commands that install the project, test it, or start the cluster for which the test's own stands in.
SETUP = re.compile(r"^.*(pip install|-m venv|bin/activate|pytest$|\.ci/run|quorumlog dev).*$", re.MULTILINE)
LOOPBACK = re.compile(r"(?:127\.0\.0\.1|localhost):(\d+)")


class Page:
    def __init__(self, cluster, capsys):
        self._cluster = cluster
        self._capsys = capsys
        self._names = {"__name__": "__main__"}
        self._addresses = {7459 + n: cluster.address_of(n) for n in cluster.ids}
        self._addresses |= {7479 + n: cluster.url_of(n).removeprefix("http://") for n in cluster.ids}

    def run(self, text):
        """Returns how many blocks ran."""
        ran, printed = 0, None
        for indent, language, code in BLOCK.findall(text):
            code = re.sub(f"^{indent}", "", code, flags=re.MULTILINE)
            if language == "text" and printed is not None:
                assert printed.splitlines() == code.splitlines()
            run = {"python": self._python, "sh": self._shell, "bash": self._shell}.get(language)
            printed = run(code) if run else None
            ran += printed is not None
        return ran

    def _python(self, code):
        code = self._redirected(code)
        if named := FILE_NAME.match(code):
            Path(named[1]).write_text(code)
            return None
        self._capsys.readouterr()
        with Client() as log:
            self._names["log"] = log  # for fragments
            exec(code, self._names)
        return self._capsys.readouterr().out

    def _shell(self, code):
        code = self._redirected(SETUP.sub("", code)).replace(".venv/bin/", "")
        assert not re.search(r"quorumlog (serve|gateway)", code), "it would never end: show it in a plain block"
        if not code.strip():
            return None
        done = subprocess.run(
            ["bash", "-eo", "pipefail", "-c", code], capture_output=True, timeout=MAX_WAIT_S, input=b""
        )
        assert done.returncode == 0 and b"Traceback" not in done.stderr, (code, done.stdout, done.stderr)
        return done.stdout.decode()

    def _redirected(self, code):
        """From the addresses of `quorumlog dev`. Any other is a KeyError, so that no example reaches a stranger."""
        return LOOPBACK.sub(lambda found: self._addresses[int(found[1])], code)


@pytest.fixture
def page(tmp_path, monkeypatch, capsys):
    with ProcessCluster(3, settings={"auto_create_topics": True}, http=True) as cluster:
        monkeypatch.chdir(tmp_path)
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setenv("QUORUMLOG_SERVER", cluster.address)
        monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
        monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
        monkeypatch.setenv("PYTEST_PLUGINS", "pytest_quorumlog")
        yield Page(cluster, capsys)
        check_logs(cluster)


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["README.md", "docs/tutorial.md", "docs/python.md", "docs/groups.md"])
def test_examples_run(page, name):
    assert page.run((CHECKOUT / name).read_text()) >= 2


def test_every_link_leads_to_a_page_and_a_heading():
    broken = []
    for path in [*CHECKOUT.glob("*.md"), *CHECKOUT.glob("docs/*.md")]:
        for name, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", BLOCK.sub("", path.read_text())):
            target = path.parent / name if name else path
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{path.name}: {name}#{anchor}")
    assert broken == []


def anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
