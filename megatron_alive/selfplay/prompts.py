"""Builds each role's prompt, and works out the longest that it can be."""

from collections.abc import Iterator

from megatron_alive.config.schema import PromptsConfig, RoleConfig
from megatron_alive.errors import UserError
from megatron_alive.selfplay.templates import FIELDS, Piece, fill, parse
from megatron_alive.selfplay.tokenizer import Tokenizer

# For the mask and the words before it, and for text that tokenises differently at a field's edges.
SMALL_FIELD_TOKENS = 16
EDGE_TOKENS = 2


class Prompts:
    def __init__(self, config: PromptsConfig, tokenizer: Tokenizer) -> None:
        if config.style == "chat" and not tokenizer.has_chat_template:
            raise UserError("prompts.style is chat, but the model's tokenizer has no chat template. Use plain.")
        self.config, self.tokenizer = config, tokenizer
        self.chat = config.style != "plain" and tokenizer.has_chat_template
        if self.chat:
            before, after = tokenizer.chat_frame(config.thinking)
            frame = [Piece(before), Piece("", "prompt"), Piece(after)]
        else:
            frame = [Piece(tokenizer.plain_start()), *parse(config.plain_format)]
        self._pieces = {
            role: [
                piece for part in frame for piece in (parse(getattr(config, role).template) if part.field else [part])
            ]
            for role in FIELDS
        }

    def build(self, role: str, **fields: str) -> list[int]:
        return self.tokenizer.encode_pieces(fill(self._pieces[role], fields))

    def settings(self, role: str) -> RoleConfig:
        """The FCP prompt is followed by a solution, so it has the solver's limits."""
        return getattr(self.config, "solver" if role == "fcp" else role)

    def starts_in_thought(self, role: str) -> bool:
        """Some chat templates open the thinking block themselves."""
        return self._pieces[role][-1].text.rstrip().endswith("<think>")

    def longest(self, document_tokens: int) -> dict[str, int]:
        """Each role's longest prompt plus response."""
        config = self.config
        budgets = {
            "document": document_tokens,
            "query": document_tokens + SMALL_FIELD_TOKENS,
            "mask": SMALL_FIELD_TOKENS,
            "lead_in": SMALL_FIELD_TOKENS,
            "target": min(document_tokens, config.constructor.max_tokens),
            "solution": config.solver.max_tokens,
            "answer": config.solver.max_tokens,
            "critique": config.reviewer.max_tokens,
        }
        return {
            role: len(self.build(role, **dict.fromkeys(budgets, "")))
            + sum(budgets[piece.field] + EDGE_TOKENS for piece in pieces if piece.field)
            + self.settings(role).max_tokens
            for role, pieces in self._pieces.items()
        }

    def context_problems(self, document_tokens: int, context: int) -> Iterator[str]:
        limits = {"constructor": ["constructor"], "solver": ["solver"]}
        for role, tokens in self.longest(document_tokens).items():
            if tokens > context:
                names = limits.get(role, ["solver", "reviewer"])
                lengths = ", ".join(f"prompts.{name}.max_tokens ({self.settings(name).max_tokens})" for name in names)
                yield (
                    f"The {role}'s longest prompt plus response is {tokens} tokens, but the model's context is "
                    f"{context}. Lower data.max_tokens ({document_tokens}) or {lengths}, or shorten its template."
                )
