"""Notes each branch that this process takes in the modules that pyproject.toml gives to coverage.py.

Before Python 3.14, coverage.py measures branches only by tracing every call in the process, and with torch and Megatron
that makes a test take 1.7 times as long. This listens to the measured modules alone. coverage.py still judges them.

It starts when it is imported, if $BRANCHES_FILE is set. With this folder on PYTHONPATH, every new Python imports it.
"""

import os
import sys
import tomllib
from fnmatch import fnmatch
from functools import cache
from pathlib import Path

ROOT = Path(__file__).parents[3]
SETTINGS = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["coverage"]["run"]


@cache
def is_measured(file):
    def is_in(setting):
        return any(fnmatch(file, pattern) for pattern in SETTINGS[setting])

    return file.startswith(str(ROOT / "megatron_alive")) and is_in("include") and not is_in("omit")


def note_branches(path):
    """Appends each new arc at once, so that forked and killed processes lose none.

    As in coverage.py, an arc is a pair of lines, and a function's first line, negated, is its entry and its exit.
    """
    monitoring, events, tool = sys.monitoring, sys.monitoring.events, sys.monitoring.COVERAGE_ID
    output = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    noted, last_lines = set(), {}

    def note(code, frame, line):
        arc = code.co_filename, last_lines[id(frame)], line
        last_lines[id(frame)] = line
        if arc not in noted:
            noted.add(arc)
            os.write(output, "{}\t{}\t{}\n".format(*arc).encode())

    def on_start(code, _offset):
        if not is_measured(code.co_filename):
            return monitoring.DISABLE
        monitoring.set_local_events(tool, code, events.LINE | events.PY_RETURN)
        last_lines[id(sys._getframe(1))] = -code.co_firstlineno
        return None

    def on_line(code, line):
        note(code, sys._getframe(1), line)

    def on_return(code, _offset, _value):
        note(code, sys._getframe(1), -code.co_firstlineno)

    monitoring.use_tool_id(tool, "branches")
    for event, callback in ((events.PY_START, on_start), (events.LINE, on_line), (events.PY_RETURN, on_return)):
        monitoring.register_callback(tool, event, callback)
    monitoring.set_events(tool, events.PY_START)


if "BRANCHES_FILE" in os.environ and not sys.monitoring.get_tool(sys.monitoring.COVERAGE_ID):
    note_branches(os.environ["BRANCHES_FILE"])
