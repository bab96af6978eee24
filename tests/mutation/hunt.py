"""A pytest plugin that collects the tests once, and then forks a process for each mutant."""

import gc
import inspect
import json
import os
import resource
import signal
import sys
import time
import traceback
from collections import Counter, defaultdict
from hashlib import sha256

import pytest

_MAX_MEMORY_BYTES = 4 << 30
_MAX_WAIT_S = 120


class Hunt:
    """Fills `killers` with the test that fails on each mutant, or None.

    `cache` has, for each mutant of an unchanged function, the test that killed it or the tests that it passed. A test
    is known there by its name and its text, so one that is new or edited is run. A mutant is given up on once
    its tests have cost `budget_s`.
    """

    def __init__(self, sources, cache, report, budget_s):
        self.killers = {}
        self._sources = sources
        self._cache = cache
        self._report = report
        self._budget_s = budget_s
        self._kills = defaultdict(Counter)  # by function, and by file

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session):
        if session.testsfailed:
            raise session.Interrupted("the tests could not be collected")
        self._tests = {_identity(item): item for item in session.items}
        gc.freeze()  # or each child would copy the whole heap at its first collection
        self._cost_s, reaching = self._survey()
        for source in self._sources:
            known, fresh = self._cache.load(source.path), {}
            try:
                for mutant in source.mutants:
                    name = _name(source, mutant)
                    fresh[name] = verdict = self._judge(source, mutant, reaching[name], known.get(name, {}))
                    self.killers[mutant] = verdict.get("killer")
                if not source.only:
                    known = {}  # what is left there is of mutants that are gone
            finally:
                self._cache.save(source.path, known | fresh)
            self._report(source, self.killers)
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, call):
        """Ends the child at its first failure, before pytest spends time on describing it."""
        if call.excinfo:
            os._exit(1)

    def pytest_keyboard_interrupt(self, excinfo):
        """Also for `pytest.exit`. Pytest's own output is off."""
        print(f"error: {str(excinfo.value) or 'interrupted'}", file=sys.stderr)

    def pytest_internalerror(self, excrepr):
        print(excrepr, file=sys.stderr)
        return True

    def _survey(self):
        """Run each test on the real code, to learn what it costs and which mutants it could notice."""

        def survey(tell):
            reached = set()
            names = {mutant: _name(source, mutant) for source in self._sources for mutant in source.mutants}
            for source in self._sources:
                source.add_probes(reached)
            for test in self._tests:
                began_s = time.process_time()
                self._run(test, max_cpu_s=_MAX_WAIT_S)
                tell([test, time.process_time() - began_s, [names[mutant] for mutant in reached]])
                reached.clear()

        told, passed = _in_child(survey)
        if not passed:
            pytest.exit(f"{list(self._tests.values())[len(told)].nodeid} fails without any mutant", 2)
        reaching = defaultdict(list)
        for test, _, names in told:
            for name in names:
                reaching[name].append(test)
        return {test: cost_s for test, cost_s, _ in told}, reaching

    def _judge(self, source, mutant, tests, earlier):
        killer, passed = earlier.get("killer"), set(earlier.get("passed", ()))
        if earlier.get("digest") != mutant.digest:
            passed = set()
        elif killer in self._tests:
            return self._killed(source, mutant, killer)
        near, far = self._kills[source.path, mutant.function], self._kills[source.path]

        def promise(test):
            return test == killer, (1 + 20 * near[test] + 3 * far[test]) / (self._cost_s[test] + 0.002)

        def attempt(tell):
            source.mutate(mutant)
            for test in untried:
                tell(test)
                self._run(test, max_cpu_s=0.5 + 5 * self._cost_s[test])

        untried, spent_s = [], 0
        for test in sorted(set(tests) - passed, key=promise, reverse=True):
            if spent_s < self._budget_s:
                untried.append(test)
                spent_s += self._cost_s[test]
        if untried:
            begun, survived = _in_child(attempt)
            if not survived and not begun:
                pytest.exit(f"could not make the mutant {_name(source, mutant)}", 2)
            if not survived:
                return self._killed(source, mutant, begun[-1])
        return {"digest": mutant.digest, "passed": [test for test in tests if test in passed] + untried}

    def _killed(self, source, mutant, killer):
        self._kills[source.path, mutant.function][killer] += 1
        self._kills[source.path][killer] += 1
        return {"digest": mutant.digest, "killer": killer}

    def _run(self, test, max_cpu_s):
        """A mutant may loop or wait for ever. Either timer then ends the process, which counts as a failure."""
        signal.setitimer(signal.ITIMER_PROF, max_cpu_s)
        signal.alarm(_MAX_WAIT_S)
        item = self._tests[test]
        item.ihook.pytest_runtest_protocol(item=item, nextitem=None)


def _name(source, mutant):
    return f"{source.path} {mutant.function}: {mutant.change}"


def _identity(item):
    return f"{item.nodeid} {sha256(inspect.getsource(item.function).encode()).hexdigest()[:8]}"


def _in_child(work):
    """What `work` has told, and whether it came to its end."""
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        status = 1
        try:
            resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY_BYTES, _MAX_MEMORY_BYTES))
            with open(writing, "w") as pipe:
                work(lambda value: print(json.dumps(value), file=pipe, flush=True))
            status = 0
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(status)
    os.close(writing)
    with open(reading) as pipe:
        told = [json.loads(line) for line in pipe]
    return told, os.waitpid(child, 0)[1] == 0
