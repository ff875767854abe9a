"""Reverses a unified diff."""

import re
from itertools import groupby

_HUNK = re.compile(r"@@ -(\d+)(,\d+)? \+(\d+)(,\d+)? @@(.*)")
_MODES = {"new file mode": "deleted file mode", "deleted file mode": "new file mode"}


def reverse_patch(patch: str) -> str:
    lines, reversed_lines = iter(patch.removesuffix("\n").split("\n")), []
    for line in lines:
        if hunk := _HUNK.match(line):
            old, new = (int(count[1:]) if count else 1 for count in (hunk[2], hunk[4]))
            reversed_lines.append(f"@@ -{hunk[3]}{hunk[4] or ''} +{hunk[1]}{hunk[2] or ''} @@{hunk[5]}")
            body: list[str] = []
            # By count, since a removed line that begins with `-- ` looks like a file's header.
            while (old > 0 or new > 0) and (changed := next(lines, None)) is not None:
                if changed.startswith("\\") and body:
                    body[-1] += f"\n{changed}"
                    continue
                old, new = old - (changed[:1] != "+"), new - (changed[:1] != "-")
                body.append({"+": "-", "-": "+"}.get(changed[:1], changed[:1]) + changed[1:])
            reversed_lines += body
        elif line.startswith("\\") and reversed_lines:
            reversed_lines[-1] += f"\n{line}"
        elif line.startswith("--- "):
            new_name = next(lines, "")[4:]
            reversed_lines += [f"--- {re.sub('^b/', 'a/', new_name)}", f"+++ {re.sub('^a/', 'b/', line[4:])}"]
        else:
            line = re.sub(r"^index (\w+)\.\.(\w+)", r"index \2..\1", line)
            reversed_lines.append(re.sub("^(new|deleted) file mode", lambda mode: _MODES[mode[0]], line))
    # In each run of changes, what is removed comes first.
    runs = groupby(reversed_lines, key=lambda line: line[:1] in ("+", "-") and line[:4] not in ("--- ", "+++ "))
    return "".join(f"{line}\n" for changes, run in runs for line in sorted(run, key=lambda r: changes and r[0] == "+"))
