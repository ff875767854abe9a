"""Builds each role's prompt, and works out the longest that it can be."""

import re
from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import takewhile

from megatron_alive.base.errors import UserError
from megatron_alive.config.schema import Example, PromptsConfig, SelfPlayConfig
from megatron_alive.objective.samples import Ids
from megatron_alive.selfplay.lengths import longest_sequences
from megatron_alive.text.chat import ChatFormat
from megatron_alive.text.templates import FIELDS, HINTS, Piece, as_message, fill, parse
from megatron_alive.text.thinking import Written, opens_thought, read_text, thought_closer
from megatron_alive.text.tokenizer import Tokenizer

PROGRAM_END = "\n```\n"


class Prompts:
    def __init__(self, config: PromptsConfig, tokenizer: Tokenizer) -> None:
        if config.style == "chat" and not tokenizer.has_chat_template:
            raise UserError("prompts.style is chat, but the model's tokenizer has no chat template. Use plain.")
        self.config = config
        self.tokenizer = tokenizer
        self.chat = config.style == "chat" or (config.style == "auto" and tokenizer.is_for_chat)
        self.chat_format: ChatFormat | None = None  # without the roles' system message, as benchmarks use it
        self._role_format: ChatFormat | None = None
        if self.chat:
            self.chat_format = ChatFormat(tokenizer, config.thinking)
            self._role_format = ChatFormat(tokenizer, config.thinking, config.system)
        # The chat template is applied to each filled message.
        frame = [Piece("", "prompt")] if self.chat else parse(config.plain_format)
        self._pieces = {role: _framed(config.template(role), frame) for role in (*FIELDS, *HINTS)}
        self._opening = lru_cache(maxsize=64)(self._write_opening)
        for role in self._pieces:  # A template that cannot take a role's examples fails now.
            self._opening(role, "")

    @cached_property
    def for_programs(self) -> "Prompts":
        """Returns the prompts of a coding task. Its query is the solver's whole message, since nothing is masked."""
        bare = {"template": "{query}", "examples": (), "reply_start": "", "stop": (PROGRAM_END,)}
        solver, fcp = self.config.solver, self.config.fcp
        roles = {"solver": solver.model_copy(update=bare), "fcp": fcp.model_copy(update={"feedback_first": True})}
        return Prompts(self.config.model_copy(update=roles), self.tokenizer)

    @cached_property
    def for_self_review(self) -> "Prompts":
        """Returns prompts whose reviewer knows no target. It gets neither the examples nor the system message."""
        blind = {"template": self.config.self_review, "examples": (), "reply_start": ""}
        changed = {"reviewer": self.config.reviewer.model_copy(update=blind), "system": ""}
        return Prompts(self.config.model_copy(update=changed), self.tokenizer)

    def _write_opening(self, role: str, mask: str) -> str:
        """Returns all that precedes the role's own message: the start of the text, the system message and examples."""
        config = self.config
        responder = config.responder(role)
        exchanges = [
            (as_message(responder.template, example.fields, guarded=False), example.reply)
            for example in (self._with_mask(example, mask) for example in responder.examples)
        ]
        if chat := self._role_format:
            return chat.before_message_after(exchanges) if exchanges else chat.before_message
        paragraphs = [config.system] if config.system else []
        for message, reply in exchanges:
            paragraphs.append(as_message(config.plain_format, {"prompt": message}, guarded=False) + reply)
        return self.tokenizer.plain_start() + "".join(f"{paragraph}\n\n" for paragraph in paragraphs)

    def _with_mask(self, example: Example, mask: str) -> Example:
        """Returns the example with the task's mask. One that names none has the solver's examples', or the default."""
        named = (each.fields["mask"] for each in (example, *self.config.solver.examples) if each.fields.get("mask"))
        own = next(named, SelfPlayConfig.model_fields["mask"].default)
        if not mask or mask == own:
            return example
        pattern = re.compile(rf"(?<!\w){re.escape(own)}(?!\w)" if own.isalnum() else re.escape(own))
        fields = {name: mask.join(pattern.split(text)) for name, text in example.fields.items()}
        return Example(fields=fields, reply=mask.join(pattern.split(example.reply)))

    @property
    def end_ids(self) -> set[int]:
        """Returns the tokens at which a model that was trained in this style should stop."""
        return set(self.tokenizer.stop_ids if self.chat else self.tokenizer.own_stop_ids)

    def build(self, role: str, **fields: str) -> Ids:
        pieces = fill(self._pieces[role], fields)
        if chat := self._role_format:
            pieces = [*chat.as_rendered(pieces), Piece(chat.after_message)]
        opening = self._opening(role, fields.get("mask", ""))
        return self.tokenizer.encode_pieces([Piece(opening), *pieces, Piece(self._given_start(role))])

    def solving(self, fields: dict[str, str], feedback: str) -> tuple[str, dict[str, str]]:
        """Returns which prompt asks for a solution, and its fields. Under a feedback, that is FCP's."""
        if feedback:
            return "fcp", fields | {"critique": feedback}
        return "solver", fields

    def read(self, role: str, sampled: Sequence[int]) -> Written:
        """Decodes the whole reply, with the first words that the prompt gave."""
        first_words = self.config.responder(role).reply_start
        if self._role_format:
            return self._role_format.read(sampled, first_words)
        return read_text(first_words + self.tokenizer.decode(sampled), self.starts_in_thought(role))

    def response_ids(self, role: str, text: str) -> list[int]:
        """Returns the ids of a whole response that says this text, as the chat template renders it, and then stops."""
        assert not self.config.responder(role).reply_start  # See `played_prompts`.
        chat, prompt_ending = self._role_format, self._prompt_ending(role)
        opening = self._before_reply(role)
        if not (chat or prompt_ending[-1:].isspace()):  # as after `Review:`
            opening += " "
        pieces = [Piece(opening), Piece(text, "text")]
        end = self.tokenizer.turn_end if chat else self.tokenizer.text_end
        if chat:
            # The end token is encoded with the text, since it may swallow the spaces before it.
            ids = self.tokenizer.encode_continuation(prompt_ending, [*pieces, Piece(chat.after_reply + chat.turn_end)])
            if ids[-1:] == [end]:
                return ids
        ids = self.tokenizer.encode_continuation(prompt_ending, pieces)
        return ids if end is None else [*ids, end]

    def starts_in_thought(self, role: str) -> bool:
        """Tells whether the prompt itself opens the thinking block, as some chat templates do."""
        return opens_thought(self._prompt_ending(role) + self._given_start(role))

    def _given_start(self, role: str) -> str:
        """Returns what the prompt holds of the reply. Given words come after an empty thinking block, if any."""
        first_words = self.config.responder(role).reply_start
        return self._before_reply(role) + first_words if first_words else ""

    def _before_reply(self, role: str) -> str:
        """Returns what a model that does not think writes between the prompt and its reply."""
        written = self._role_format.before_reply if self._role_format else ""
        closer = thought_closer(self._prompt_ending(role))
        if closer not in written:
            return f"\n{closer}\n\n"
        return written

    def _prompt_ending(self, role: str) -> str:
        """Returns the prompt's own words after its last field."""
        if self._role_format:
            return self._role_format.after_message
        ending = list(takewhile(lambda piece: not piece.field, reversed(self._pieces[role])))
        return "".join(piece.text for piece in reversed(ending))

    def longest(self, document_tokens: int) -> dict[str, int]:
        """Returns each role's longest prompt plus response, in tokens."""
        empty = {piece.field: "" for pieces in self._pieces.values() for piece in pieces if piece.field}
        template_tokens = {role: len(self.build(role, **empty)) for role in FIELDS}
        return longest_sequences(self.config, document_tokens, template_tokens)


def _framed(template: str, frame: list[Piece]) -> list[Piece]:
    """Puts a role's template in the place of the frame's field."""
    pieces: list[Piece] = []
    for piece in frame:
        if piece.field:
            pieces += parse(template)
        else:
            pieces.append(piece)
    return pieces
