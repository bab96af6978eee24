"""Python imports this as it starts, in a broker that has this folder on its PYTHONPATH."""

import os
import runpy
from pathlib import Path

# By path: the checkout that holds the probe need not be the one that is measured.
_module = runpy.run_path(str(Path(__file__).parents[1] / "probe.py"))
_probe = _module["Probe"](Path(os.environ[_module["DIRECTORY_VARIABLE"]]))
_probe.clock.install()
_probe.install()
