"""The longest that each role's prompt and response can be."""

from collections.abc import Iterator, Mapping

from megatron_alive.config.schema import PromptsConfig
from megatron_alive.text.templates import FIELDS, as_message, parse

SMALL_FIELD_TOKENS = 16  # allowed for the mask, or for the words before it
EDGE_TOKENS = 2  # allowed for each field, since text can tokenise differently at a field's edges
BYTES_PER_TOKEN = 4
CHAT_FRAME_TOKENS = 32


def rough_template_tokens(config: PromptsConfig) -> dict[str, int]:
    """Estimates the length of each role's prompt with empty fields, without a tokenizer."""
    tokens = {}
    for role in FIELDS:
        responder = config.responder(role)
        text = config.template(role) + responder.reply_start
        for example in responder.examples:
            text += as_message(responder.template, example.fields) + example.reply
        tokens[role] = len(text.encode()) // BYTES_PER_TOKEN + CHAT_FRAME_TOKENS * (1 + len(responder.examples))
    return tokens


def longest_sequences(config: PromptsConfig, document_tokens: int, templates: Mapping[str, int]) -> dict[str, int]:
    """Returns each role's longest prompt plus response. `templates` has its prompt's length with empty fields."""
    budgets = {
        "document": document_tokens,
        "query": document_tokens + SMALL_FIELD_TOKENS,
        "target": min(document_tokens, config.constructor.max_tokens),
        "solution": config.solver.max_tokens + len(config.solver.reply_start.encode()),
        "answer": config.solver.max_tokens,
        "critique": config.reviewer.max_tokens + len(config.reviewer.reply_start.encode()),
    }
    longest = {}
    for role in FIELDS:
        fields = [piece.field for piece in parse(config.template(role)) if piece.field]
        field_tokens = sum(budgets.get(field, SMALL_FIELD_TOKENS) + EDGE_TOKENS for field in fields)
        longest[role] = templates[role] + field_tokens + config.responder(role).max_tokens
    return longest


def context_problems(
    config: PromptsConfig, document_tokens: int, longest: Mapping[str, int], context: int
) -> Iterator[str]:
    """Yields a problem for each role whose longest sequence does not fit the model's context."""
    for role, tokens in longest.items():
        if tokens > context:
            names = [role] if role in ("constructor", "solver") else ["solver", "reviewer"]
            limits = ", ".join(f"prompts.{name}.max_tokens ({config.responder(name).max_tokens})" for name in names)
            yield (
                f"The {role}'s longest prompt plus response is {tokens} tokens, but the model's context is "
                f"{context}. Lower data.max_tokens ({document_tokens}) or {limits}, or shorten its template."
            )
