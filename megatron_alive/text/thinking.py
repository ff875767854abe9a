"""Tells a reply from the thinking before it, in the markers of any model family."""

from typing import NamedTuple

import regex

from megatron_alive.text import harmony

# Markers that follow no rule: what opens the thinking, and what leads on to the reply.
_PAIRS = {
    harmony.ANALYSIS: harmony.END + harmony.ASSISTANT + harmony.FINAL,  # gpt-oss
    "<|channel>": "<channel|>",  # Gemma 4
    "<|open|>think<|sep|>": "<|close|>think<|sep|>",  # Kimi K3
    "<|inner_prefix|>": "<|inner_suffix|>",  # Apertus
    "<|content_thinking|>": "<|content_text|>",  # Inkling
    "to=self<|message|>": "<|eom|>",  # Muse
    "<|think|>": "<|content|>",  # Solar
    "Here is my thought process:": "Here is my response:",  # Granite 3.2
}
# The rest name the thinking. Their end has a slash, as in </seed:think>, or a word, as in <|END_THINKING|>.
_WORD = r"(?i:think(?:ing)?|thoughts?)"
_NAME = rf"(?:\w{{1,12}}[:|])?{_WORD}(?::\w{{1,20}}|_fast(?:er)?)?"
_TOKEN_NAME = rf"(?:{_WORD}|(?i:reason(?:ing)?))"


def _markers(slash: str, edge: str) -> str:
    return (
        rf"<{slash}{_NAME}>|◁{slash}{_WORD}▷|\[{slash}(?:THINK(?:ING)?|THOUGHT|REASONING)\]"
        rf"|<[|｜](?:{slash}{_TOKEN_NAME}|(?i:{edge})(?:[_▁]of)?[_▁]{_TOKEN_NAME}|{_TOKEN_NAME}[_▁](?i:{edge}))[|｜]>"
    )


_OPENING = "|".join([*map(regex.escape, _PAIRS), _markers("", "start|begin")])
# Muse's marker is found from its bracket. To try every t of a text would make the search four times as long.
_OPENING = _OPENING.replace("to=self", r"(?<=\Kto=self)")
_CLOSING = "|".join([*map(regex.escape, _PAIRS.values()), _markers("/", "end")])
_MARKER = regex.compile(rf"(?P<opening>{_OPENING})|{_CLOSING}")
_EDGE = regex.compile(r"(?i)start|begin")


class Written(NamedTuple):
    """What a model wrote, as a reader is shown it and as it is parsed."""

    text: str
    without_thinking: str


def read_text(output: str, starts_in_thought: bool = False) -> Written:
    return Written(output, strip_thinking(output, starts_in_thought))


def strip_thinking(output: str, starts_in_thought: bool = False) -> str:
    """Returns a text without its thinking, including a block that never closes or never opened."""
    reply = harmony.reply_in_text(output)
    return outside_markers(output, output, starts_in_thought) if reply is None else reply


def outside_markers(output: str, marked: str, starts_in_thought: bool) -> str:
    """Returns the output without its thinking, by the markers in `marked`, a copy in which some may be blanked out."""
    kept: list[str] = []
    is_thinking, position = starts_in_thought, 0
    for marker in _MARKER.finditer(marked):
        if marker[0].startswith("Here is") and not _is_granites(output):  # Any model may write one of the two.
            continue
        if not is_thinking and marker["opening"]:
            kept.append(output[position : marker.start()])
        elif not is_thinking:
            kept.clear()
        is_thinking, position = bool(marker["opening"]), marker.end()
    return "".join(kept if is_thinking else [*kept, output[position:]])


def _is_granites(output: str) -> bool:
    return output.lstrip().startswith("Here is my thought process:") and "Here is my response:" in output


def mentions_thinking(text: str) -> bool:
    return _MARKER.search(text) is not None


def thought_closer(prompt_ending: str) -> str:
    """Returns the marker that closes the thinking block which a prompt ends by opening, or else an empty string."""
    markers = list(_MARKER.finditer(prompt_ending))
    if not (markers and markers[-1]["opening"]):
        return ""
    opening, rest = markers[-1][0], prompt_ending[markers[-1].end() :]
    if rest.strip() not in ("", "thought"):  # Gemma 4 names its channel after the marker.
        return ""
    if opening in _PAIRS:
        return _PAIRS[opening]
    if _EDGE.search(opening):
        return _EDGE.sub("END" if opening.isupper() else "end", opening)
    return regex.sub(r"^.[|｜]?", r"\g<0>/", opening)


def opens_thought(prompt_ending: str) -> bool:
    """Tells whether a prompt that ends in these words opens the thinking block itself."""
    return bool(thought_closer(prompt_ending))
