"""Writes the arcs in a file as coverage.py's data, for `coverage report`."""

import sys
from collections import defaultdict
from pathlib import Path

from coverage import Coverage

arcs = defaultdict(set)
for line in Path(sys.argv[1]).read_text().splitlines():
    file, start, end = line.split("\t")
    arcs[file].add((int(start), int(end)))
data = Coverage().get_data()
data.erase()
data.add_arcs(arcs)
