"""Reads the turns of a chat, in the forms of OpenAI's and Anthropic's APIs and of ShareGPT."""

import json
import re
from dataclasses import dataclass
from typing import Any

from megatron_alive.corpus.columns import clean_text, nested, plain_name

# The usual names of a column that holds a chat, in order of preference.
CHATS = ("messages", "conversations", "conversation")
CONTENT_KEYS = ("content", "value", "text", "parts")
CALL_KEYS = ("tool_calls", "tool_call", "function_calls", "function_call")
ARGUMENT_KEYS = ("arguments", "input", "parameters", "args")
SYSTEM, USER, ASSISTANT = "System", "User", "Assistant"
# Any other role is labelled with its own name.
LABELS = {
    **dict.fromkeys(("system", "developer"), SYSTEM),
    **dict.fromkeys(("user", "human", "prompter"), USER),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "bot", "model"), ASSISTANT),
    **dict.fromkeys(("function_call", "tool_call"), "Tool call"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "tool_response"), "Tool"),
}
# These keys and types of parts are known, and left out. Whatever else a turn holds is kept, under its name.
_REASONING = re.compile(r"(?:redacted_)?(?:reasoning|thinking|thought)(?:_\w+)?")
_MEDIA = re.compile(r"(?:input_|output_)?(?:image|audio|video|file)s?(?:_\w+)?|inline_data")
_ABOUT_A_PART = re.compile(r"type|index|(?:\w+_)?id|cache_control|annotations|logprobs")
_ABOUT_A_TURN = re.compile(
    rf"{_ABOUT_A_PART.pattern}|role|from|name|author|model|channel|recipient|weight|loss_mask|status|finish_reason"
    r"|meta(?:data)?|usage|time(?:stamp)?|created(?:_\w+)?|lang(?:uage)?|country|state|hashed_ip|header"
    r"|(?:remark|note|comment|tag|label|rating)s?|source|category|uuid|date|mask|markdown"
)


@dataclass(frozen=True)
class Turn:
    label: str
    text: str


def is_chat(value: Any) -> bool:
    """Tells whether the value is a list that starts with a turn."""
    return isinstance(value, list) and bool(value) and role_of(value[0]) is not None


def without_false_chats(whole: dict[str, Any]) -> list[str]:
    """Returns an object's keys, except any that has the name of a chat, but holds neither one nor a column of them."""
    names = []
    for name, value in whole.items():
        rows = list(value.values()) if isinstance(value, dict) else _as_list(value)
        if plain_name(name) not in CHATS or is_chat(value) or any(map(is_chat, rows)):
            names.append(name)
    return names


def read_turns(value: Any, column: str, as_prompt: bool = False) -> list[Turn]:
    """Returns a chat's turns. Raises ValueError if the value is no chat.

    A document leaves out empty turns and the system's, which are usually the same in every record. A chat that is read
    `as_prompt` keeps them, and is refused if it holds what a model could not be shown.
    """
    value = nested(value)
    if not isinstance(value, list | None):
        raise ValueError(f"{column!r} should be a list of turns, but is a {type(value).__name__}")
    turns = []
    for number, stored in enumerate(value or [], start=1):
        try:
            turns += _turns(stored, as_prompt)
        except ValueError as error:
            raise ValueError(f"turn {number} of {column!r} {error}") from None
    if not as_prompt:
        turns = [turn for turn in turns if turn.label != SYSTEM and turn.text.strip()]
    return [Turn(turn.label, clean_text(turn.text).strip()) for turn in turns]


def transcript(turns: list[Turn]) -> str:
    """Returns the turns as paragraphs. If there are several, each starts with its label."""
    if len(turns) == 1:
        return turns[0].text
    return "\n\n".join(f"{turn.label}: {turn.text}" for turn in turns)


def role_of(stored: Any) -> str | None:
    if not isinstance(stored, dict):
        return None
    role = stored.get("role") or stored.get("from")
    return role.strip() if isinstance(role, str) else None


def _turns(stored: Any, as_prompt: bool) -> list[Turn]:
    """Returns what one stored turn says, with each call of a tool and each result as a turn of its own."""
    role = role_of(stored)
    if role is None or stored.keys().isdisjoint((*CONTENT_KEYS, *CALL_KEYS)):
        raise ValueError("should be an object with 'role' and 'content', or with 'from' and 'value'")
    filled = {plain_name(key): value for key, value in stored.items() if not _is_empty(value)}
    content = _as_list(filled.pop(next((key for key in CONTENT_KEYS if key in filled), ""), None))
    calls = [call for key in CALL_KEYS for call in _as_list(nested(filled.pop(key, None)))]
    # A number or a flag beside a turn's content is about the turn, as a rating is.
    unknown = {
        key: value
        for key, value in filled.items()
        if not any(known.fullmatch(key) for known in (_ABOUT_A_TURN, _REASONING, _MEDIA))
        and (isinstance(value, str | list | dict) or not (content or calls))
        and _as_list(value) != content
    }
    media = list(filter(_MEDIA.fullmatch, [*filled, *map(_type_of, content)]))
    if as_prompt and (unknown or media):
        raise ValueError(f"has {[*unknown, *media][0]!r:.60}, but a model can be asked only a turn's text")

    results = [Turn("Tool", _result(part)) for part in content if _type_of(part) == "tool_result"]
    calls = [part for part in content if _type_of(part) == "tool_use"] + calls
    said = [part for part in content if _type_of(part) not in ("tool_result", "tool_use")]
    text = _text([*(f"{key}: {_spelled(value)}" for key, value in unknown.items()), *said])
    return [*results, Turn(LABELS.get(role.lower(), role), text), *map(_tool_call, calls)]


def _is_empty(value: Any) -> bool:
    return value is None or value in ("", [], {})


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _type_of(part: Any) -> str:
    return str(part.get("type") or "") if isinstance(part, dict) else ""


def _substance(part: dict[str, Any]) -> dict[str, Any]:
    """Returns a part or a call without its empty values, and without those that only identify it."""
    return {key: value for key, value in part.items() if not (_is_empty(value) or _ABOUT_A_PART.fullmatch(str(key)))}


def _text(content: Any) -> str:
    """Joins the parts of a turn's content. A part that is neither text, nor known to be left out, is kept as JSON."""
    texts: list[str] = []
    for part in _as_list(content):
        if _MEDIA.fullmatch(_type_of(part)) or _REASONING.fullmatch(_type_of(part)):
            continue
        is_text = isinstance(part, dict) and ("text" in part or _type_of(part).endswith("text"))
        if is_text and len(held := _substance(part)) <= 1 and held.keys() <= set(CONTENT_KEYS):
            texts += map(_spelled, held.values())
        else:
            texts.append(_spelled(part))
    return "\n".join(text for text in texts if text)


def _result(part: dict[str, Any]) -> str:
    held = _substance(part)
    return _text([*_as_list(held.pop("content", None)), held if held.keys() - {"is_error", "name"} else None])


def _tool_call(call: Any) -> Turn:
    if isinstance(call, str):  # It is already written out.
        return Turn("Tool call", call)
    held = _substance(call) if isinstance(call, dict) else {}
    if isinstance(function := nested(held.get("function")), dict):
        del held["function"]
        held |= _substance(function)
    if not (name := held.pop("name", None)):
        raise ValueError("has a tool call without a 'name'")
    is_usual = len(held) <= 1 and held.keys() <= set(ARGUMENT_KEYS)
    return Turn("Tool call", f"{name}({_spelled(next(iter(held.values()), None) if is_usual else held)})")


def _spelled(value: Any) -> str:
    """Returns a text as it is, a null as nothing, and any other value as JSON."""
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False, default=str)
