"""Finds what a text puts in `\\boxed{}`, and the final answer of a stored solution."""

from collections.abc import Iterator

import regex

from megatron_alive.text.thinking import strip_thinking

BOXES_TRIED = 4  # counted from the end of the output
# A number or a letter needs no braces, as in `\boxed 7`.
_BOX = regex.compile(r"\\(?:boxed|fbox|framebox)(?:\s*+(?=\{)| ++(?P<bare>\d++|[A-Z])(?=[.,]?(?:[\s$]|\\[)\]]|\Z)))")
_BRACE = regex.compile(r"\\.|[{}]")  # The first branch passes over escaped braces.
_SIDE_BY_SIDE = regex.compile(r"(?:[ \t$~*]|\\[ ,;()]|\\q?quad\b)*+")  # all that may lie between two boxes of a list
_STYLED = regex.compile(r"\\(?:text|textbf|textit|textrm|texttt|mathrm|mathbf|mbox)\{([^{}]*+)\}")
_STYLES_NESTED = 3
_AFTER_HASHES = regex.compile(r"####(?!#)(.+)")
# What no heading says: a formula, a number with its unit, or a verdict.
_VALUE = regex.compile(
    r"(?:\\[a-zA-Z]++(?:\{[a-z ]*+\})?|\P{L}|\p{L}(?!\p{L}))++(?:(?<=\d )\p{Ll}++)?|(?i:yes|no|true|false)\.?"
)


def final_answer(solution: str, is_answer: bool = False) -> str:
    """Returns what follows GSM8K's `####`, or else what is in the last box, or else an empty string.

    Thinking holds no answer. Words after `####` are a heading in Markdown, unless the text `is_answer` by its column,
    and has neither a box nor another heading.
    """
    reply = strip_thinking(solution)
    before, _, last_line = reply.rstrip().rpartition("\n")
    marked = found[1].strip() if (found := _AFTER_HASHES.fullmatch(last_line)) else ""
    if _VALUE.fullmatch(marked) and not _BOX.search(marked):
        return marked
    may_be_words = is_answer and "\n#" not in f"\n{before}"
    return next(boxed(reply), marked if may_be_words else "")


def boxed(output: str) -> Iterator[str]:
    """Yields what the last boxes hold, starting from the end. Boxes of one kind side by side are yielded as a list."""
    lists: list[list[str]] = []
    previous_end = 0
    for box in list(_BOX.finditer(output))[-BOXES_TRIED:]:
        end = box.end() if box["bare"] else _after_braces(output, box.end())
        if end is None or not (inside := box["bare"] or output[box.end() + 1 : end - 1].strip()):
            continue
        side_by_side = previous_end <= box.start() and _SIDE_BY_SIDE.fullmatch(output, previous_end, box.start())
        if lists and side_by_side and _is_numeric(inside) == _is_numeric(lists[-1][-1]):
            lists[-1].append(inside)
        else:
            lists.append([inside])
        previous_end = end
    for items in reversed(lists):
        yield ", ".join(dict.fromkeys(items))


def _is_numeric(answer: str) -> bool:
    """Tells a value, such as "12 kg", from words or an option, such as "(C) 12 kg"."""
    return regex.match(r"\(?\p{L}", plain(answer)) is None


def _after_braces(text: str, opening: int) -> int | None:
    """Returns the position after the partner of the brace at `opening`, or None if it never closes."""
    depth = 0
    for brace in _BRACE.finditer(text, opening):
        if brace[0] == "{":
            depth += 1
        elif brace[0] == "}":
            depth -= 1
        if depth == 0:
            return brace.end()
    return None


def plain(text: str) -> str:
    """Removes the marks of LaTeX and Markdown that only change how the text looks."""
    for _ in range(_STYLES_NESTED):
        text = _STYLED.sub(r"\1", text)
    text = text.replace("{,}", ",").replace("\\ ", " ")
    return regex.sub(r"\\[,;!()$%]|\*\*|\$", "", text).strip()
