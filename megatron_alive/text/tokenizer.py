"""Turns text into token ids and back, such that only a template's own words can become control tokens."""

import json
import re
import secrets
import string
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray

from megatron_alive.base.errors import UserError
from megatron_alive.base.json_files import read_json
from megatron_alive.text import harmony
from megatron_alive.text.seams import CachedEncoder, keeps_seams
from megatron_alive.text.spellings import Spellings
from megatron_alive.text.templates import Piece

Thinking = bool | str | None  # on or off, on with this reasoning effort, or as the chat template has it
# A message and a reply that are passed through the chat template, to see what the template puts around them.
PROBE = "Xq7probe7qX"
REPLY_PROBE = "Xq7reply7qX"
SYSTEM_PROBE = "Xq7system7qX"
_MATCHES_NOTHING = "(?!)"
# What chat templates call the switch for thinking, with its values for on and off.
THINKING_SWITCHES = (
    ("enable_thinking", True, False),
    ("thinking", True, False),
    ("reasoning", True, False),
    ("enable_reasoning", True, False),
    ("thinking_mode", "enabled", "disabled"),
    ("thinking_mode", "thinking", "chat"),
    ("thinking_budget", -1, 0),
    ("reasoning_effort", "high", "none"),
    ("reasoning_effort", "high", "no_think"),
)
# The date that a chat template prints, so that a run has the same prompts whenever it resumes. It is Llama 3's own.
TEMPLATE_DATE = datetime(2024, 7, 26, tzinfo=UTC)
_DIRECTIVES = [f"%{flag}{letter}" for flag in ("", "-") for letter in string.ascii_letters if letter != "s"]
_DATE_PARTS = {directive: TEMPLATE_DATE.strftime(directive) for directive in _DIRECTIVES}
_DATE_PARTS |= {"%s": str(int(TEMPLATE_DATE.timestamp()))}  # strftime would read the machine's time zone for this one.
# transformers passes a template only data and no functions, so its `strftime_now` is hidden behind a macro.
_DATE_MACRO = (
    "{% macro strftime_now(format) %}"
    "{% set date = namespace(text=format) %}"
    "{% for directive, value in " + repr(list(_DATE_PARTS.items())) + " %}"
    "{% set date.text = date.text.replace(directive, value) %}"
    "{% endfor %}"
    "{{ date.text.replace('%%', '%') }}"
    "{% endmacro %}\n"  # Jinja drops the line break after a block, which must not be the template's own.
)


class PlainTokenizer:
    """Tokenises without the added tokens, so <|im_end|> and <think> are spelled out like any other text."""

    def __init__(self, description: dict[str, Any]) -> None:
        plain: dict[str, Any] = description | {"added_tokens": [], "truncation": None, "padding": None}
        self._backend = tokenizers.Tokenizer.from_str(json.dumps(plain))

    def encode(self, text: str) -> list[int]:
        return _encode(self._backend, text).ids

    def token_starts(self, text: str) -> list[int]:
        """Returns the offset, in characters, at which each token starts."""
        return [start for start, _ in _encode(self._backend, text).offsets]


class Tokenizer(PlainTokenizer):
    """Adds a model's control tokens, chat template and stop tokens to the plain tokenizer."""

    def __init__(self, folder: Path) -> None:
        if not any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
            raise UserError(f"{folder} has no tokenizer files, such as tokenizer.json.")
        from transformers import AutoTokenizer

        try:
            self._hf = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            description = json.loads(self._hf.backend_tokenizer.to_str())
        except Exception as error:
            raise UserError(f"The tokenizer in {folder} does not load: {error}") from None
        super().__init__(description)
        self.folder = folder
        # A post-processor would trim the offsets that `_encode_whole` relies on.
        whole = description | {"truncation": None, "padding": None, "post_processor": None}
        self._with_controls = tokenizers.Tokenizer.from_str(json.dumps(whole))
        self.has_chat_template = bool(self._hf.chat_template)
        self.size = max(self._with_controls.get_vocab().values()) + 1

        controls = [token for token in description["added_tokens"] if _is_control(token, self._hf.chat_template)]
        self._control_ids = {token["content"]: token["id"] for token in controls}
        self._controls = set(self._control_ids.values())
        self._special = {token["id"] for token in controls if token["special"]} - {self._hf.unk_token_id}
        self._control_pattern = _any_of(self._control_ids)
        self._is_control = np.zeros(self.size, bool)
        self._is_control[list(self._controls)] = True
        self._cached = CachedEncoder(self._with_controls) if keeps_seams(description) else None
        is_byte_level = isinstance(self._with_controls.decoder, tokenizers.decoders.ByteLevel)
        self._spellings = Spellings(self._with_controls) if is_byte_level else None
        # The plain tokenizer's one added token, which no text holds. It stands in for a control token before a text.
        self._anchor = secrets.token_hex(16)
        self._backend.add_special_tokens([self._anchor])

        has_harmony_tokens = self._control_ids.keys() >= set(harmony.TOKENS)
        self.is_harmony = has_harmony_tokens and harmony.CHANNEL in str(self._hf.chat_template)

        self.text_end = self._hf.eos_token_id
        self.turn_end = self.text_end
        if self.has_chat_template:
            with suppress(UserError):  # A template that fails matters only in the chat style, which reports it.
                self.turn_end = self._find_turn_end()
        configured = _configured_eos_ids(folder, self.text_end)
        if self.is_harmony:  # Its first configs left out the call, and some templates end the last message like any.
            self.turn_end, call, end = (self._control_ids[name] for name in (harmony.RETURN, harmony.CALL, harmony.END))
            configured = (configured | {self.turn_end, call}) - {end}
        # A base model may ship a chat template, but its config does not name the template's end of a turn.
        self.is_for_chat = self.has_chat_template and self.turn_end in (configured or [self.text_end])
        self.own_stop_ids = tuple(sorted({self.text_end, *configured} - {None}))
        self.stop_ids = tuple(sorted({self.turn_end, *self.own_stop_ids} - {None}))

    def _find_turn_end(self) -> int | None:
        """Finds the token that ends a turn from the chat template, since a base model's config does not name it."""
        _, _, after_reply = self.render_chat(PROBE, REPLY_PROBE, None).rpartition(REPLY_PROBE)
        _, closing = self.split_at_control(after_reply)
        return self._control_ids.get(closing, self.text_end)

    @property
    def chat_template(self) -> str:
        return self._hf.get_chat_template()

    @cached_property
    def thinking_switch(self) -> dict[bool, dict[str, Any]]:
        """Returns the template's arguments with thinking and without, or nothing if no switch changes its prompt."""
        for name, on, off in THINKING_SWITCHES:
            # A template that only prints the value gives it no meaning.
            is_known = not isinstance(off, str) or re.search(f"['\"]{off}['\"]", str(self._hf.chat_template))
            if is_known and self._prompts_differ({name: on}, {name: off}):
                return {True: {name: on}, False: {name: off}}
        return {}

    @cached_property
    def takes_effort(self) -> bool:
        """Tells whether the reasoning effort changes the template's prompt."""
        low = self._options("low")
        return any(self._prompts_differ(low, self._options(effort)) for effort in ("medium", "high"))

    def _prompts_differ(self, options: dict[str, Any], others: dict[str, Any]) -> bool:
        turns = [{"role": "user", "content": PROBE}]
        with suppress(Exception):  # A template is a program, and can raise anything.
            return self._render(turns, True, options) != self._render(turns, True, others)
        return False

    def _options(self, thinking: Thinking) -> dict[str, Any]:
        """Returns the arguments that tell the template how the model is to think."""
        if thinking is None:
            return {}
        effort = {"reasoning_effort": thinking} if isinstance(thinking, str) else {}
        return self.thinking_switch.get(bool(thinking), {}) | effort

    def _render(self, turns: list[dict[str, str]], prompts: bool, options: dict[str, Any]) -> str:
        template = self.chat_template
        if "strftime_now" in template:
            template = _DATE_MACRO + template
        if self.is_harmony and "enable_thinking" not in template:
            template += harmony.THINKING_SWITCH
        return self._hf.apply_chat_template(
            turns, chat_template=template, tokenize=False, add_generation_prompt=prompts, **options
        )

    def split_at_control(self, text: str) -> tuple[str, str]:
        """Returns what precedes the text's first control token, and that token. Without one, both are empty."""
        control = self._control_pattern.search(text)
        if not control:
            return "", ""
        return text[: control.start()], control.group()

    def render_chat(self, message: str, reply: str | None, thinking: Thinking, system: str = "") -> str:
        """Applies the chat template to a user's message and its reply. Without a reply, it prompts for one."""
        turns = [{"role": "user", "content": message}]
        if system:
            turns.insert(0, {"role": "system", "content": system})
        if reply is not None:
            turns.append({"role": "assistant", "content": reply})
        try:
            return self._render(turns, reply is None, self._options(thinking))
        except Exception as error:  # A template is a program, and can raise anything.
            if system:
                raise UserError(f"The chat template in {self.folder} refuses prompts.system ({error}).") from None
            raise self._unusable_template(f"fails on a chat of one message ({error})") from None

    def render_turns(self, turns: list[dict[str, str]], thinking: Thinking) -> str:
        """Applies the chat template to a conversation, and prompts for the next reply."""
        try:
            return self._render(turns, True, self._options(thinking))
        except Exception as error:  # A template is a program, and can raise anything.
            roles = ", ".join(turn["role"] for turn in turns)
            raise self._unusable_template(f"fails on a chat of the turns {roles} ({error})") from None

    def chat_frame(self, thinking: Thinking, system: str = "") -> tuple[str, str]:
        """Returns what the chat template puts before and after a user's message."""
        parts = self.render_chat(PROBE, None, thinking, system).split(PROBE)
        if len(parts) != 2:
            raise self._unusable_template(f"writes a user's message {len(parts) - 1} times, and not once")
        if system and SYSTEM_PROBE not in self.render_chat(PROBE, None, thinking, SYSTEM_PROBE):
            raise UserError(f"The chat template in {self.folder} drops prompts.system. Put it in the roles' templates.")
        return parts[0], parts[1]

    def frame_after(self, exchanges: Sequence[tuple[str, str]], thinking: Thinking, system: str = "") -> str:
        """Returns what the chat template puts before a user's message that follows these messages and replies."""
        turns = [{"role": "system", "content": system}] if system else []
        for message, reply in exchanges:
            turns += [{"role": "user", "content": message}, {"role": "assistant", "content": reply}]
        before, found, _ = self.render_turns([*turns, {"role": "user", "content": PROBE}], thinking).partition(PROBE)
        if not (found and all(message.strip() in before for message, _ in exchanges)):
            raise self._unusable_template("does not write every turn of a chat, so a role cannot have examples")
        return before

    def _unusable_template(self, fault: str) -> UserError:
        return UserError(f"The chat template in {self.folder} {fault}. Mend it, or set prompts.style=plain.")

    def plain_start(self) -> str:
        """Returns the start-of-text token if the model expects one, and otherwise an empty string."""
        expected = self._hf.encode("a")[:1] == [self._hf.bos_token_id]
        return self._hf.bos_token if expected else ""

    def encode_pieces(self, pieces: Sequence[Piece]) -> NDArray[np.int32]:
        """Encodes a filled template as one string, as transformers does.

        Where a field spells a control token, the text between the template's own control tokens is encoded again, as
        plain text.
        """
        text = "".join(piece.text for piece in pieces)
        # The same string with the fields blanked out. A token is the template's own if it reads the same in both.
        own_words = "".join(" " * len(piece.text) if piece.field else piece.text for piece in pieces)
        spelled = list(self._control_pattern.finditer(text))
        if self._cached and all(own_words.startswith(control[0], control.start()) for control in spelled):
            ids = self._cached.encode([piece.text for piece in pieces])
            # A normaliser or the model may make a control token of text that does not spell it.
            if ids[self._is_control[ids]].tolist() == [self._control_ids[control[0]] for control in spelled]:
                return ids
        return np.array(self._encode_whole(text, own_words), np.int32)

    def _encode_whole(self, text: str, own_words: str) -> list[int]:
        encoding = _encode(self._with_controls, text)
        ids: list[int] = []
        stretch: list[int] = []  # the tokens since the template's last control token
        stretch_start = 0
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if token in self._controls and text[start:end].strip() == own_words[start:end].strip():
                ids += [*self._without_controls(stretch, text, stretch_start, start), token]
                stretch, stretch_start = [], end
            else:
                stretch.append(token)
        return ids + self._without_controls(stretch, text, stretch_start, len(text))

    def _without_controls(self, ids: list[int], text: str, start: int, end: int) -> list[int]:
        """Returns the ids of `text[start:end]`: the given ones, or its plain encoding if they hold a control token."""
        if self._controls.isdisjoint(ids):
            return ids
        # SentencePiece may put a space before the start of a string, and none after a control token.
        plain = self.encode(self._anchor + text[start:end])[1:] if start else self.encode(text[:end])
        spelled = []
        for token in plain:
            if token in self._special:  # A Unigram model finds these in its own vocabulary too.
                letters = self._backend.id_to_token(token) or ""
                spelled += [part.id for letter in letters for part in self._backend.model.tokenize(letter)]
            else:
                spelled.append(token)
        return spelled

    def encode_continuation(self, prompt_ending: str, pieces: Sequence[Piece]) -> list[int]:
        """Encodes what follows a prompt that ends in these words. On its own, SentencePiece would add a space to it."""
        # If a token spans the join, a line break stands in for the prompt.
        for context in (Piece(PROBE + prompt_ending), Piece("\n")):
            before, together = self.encode_pieces([context]), self.encode_pieces([context, *pieces])
            if np.array_equal(together[: len(before)], before):
                return together[len(before) :].tolist()
        return self.encode_pieces(pieces).tolist()

    def decode(self, ids: Sequence[int]) -> str:
        """Decodes without the final stop token.

        Ids past the tokenizer's vocabulary, which a padded model can sample, give no text.
        """
        return self._decode(self._without_stop(ids))

    def decode_marked(self, ids: Sequence[int]) -> tuple[str, str]:
        """Returns the text, and a copy with blanks wherever ordinary tokens only spell a control token."""
        runs = [list(run) for _, run in groupby(self._without_stop(ids), self._controls.__contains__)]
        texts = list(map(self._decode, runs))
        marked = [
            text if run[0] in self._controls else self._control_pattern.sub(lambda found: " " * len(found[0]), text)
            for run, text in zip(runs, texts, strict=True)
        ]
        return "".join(texts), "".join(marked)

    def _decode(self, ids: list[int]) -> str:
        if self._spellings is not None:
            return self._spellings.decode(ids)
        return self._with_controls.decode_batch([ids], skip_special_tokens=False)[0]

    def _without_stop(self, ids: Sequence[int]) -> list[int]:
        return list(ids[:-1] if ids and ids[-1] in self.stop_ids else ids)


def _encode(backend: tokenizers.Tokenizer, text: str) -> tokenizers.Encoding:
    """Encodes a batch of one. Only the library's batch methods release Python's lock, so that threads run at once."""
    return backend.encode_batch([text], add_special_tokens=False)[0]


def eos_ids(config: dict[str, Any]) -> list[int]:
    """Returns the end tokens that a model's config names. It may name none, one or a list."""
    named = config.get("eos_token_id")
    if named is None:  # A multimodal model names them in its text model's config.
        return eos_ids(config["text_config"]) if config.get("text_config") else []
    return named if isinstance(named, list) else [named]


def _configured_eos_ids(folder: Path, tokenizers_own: int) -> set[int]:
    files = [folder / "config.json", folder / "generation_config.json"]
    configs = [read_json(file) for file in files if file.exists()]
    named = {token for config in configs for token in eos_ids(config)}
    # Qwen3.5's chat models have their base models' end token in config.json, and the smaller ones have no generation
    # config. Only the tokenizer's own end token tells them apart.
    if any(str(config.get("model_type")).startswith("qwen3_5") for config in configs):
        named.add(tokenizers_own)
    return named


def _is_control(token: dict[str, Any], chat_template: object) -> bool:
    """Tells a control token from an added word or run of spaces, which ordinary text is meant to use.

    Many control tokens, such as <think>, are not marked as special. They have brackets, or the template writes them.
    """
    content = token["content"].strip()
    if token["special"] or re.search(r"[<>\[\]]", content):
        return True
    return bool(content and chat_template) and content in str(chat_template)


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Returns a pattern that matches any of the tokens, and prefers the longest."""
    alternatives = "|".join(re.escape(token) for token in sorted(tokens, key=len, reverse=True))
    return re.compile(alternatives or _MATCHES_NOTHING)
