"""Builds the prompt of a benchmark's question. Of the `prompts` settings, the roles' do not apply."""

from collections.abc import Sequence

from megatron_alive.base.errors import UserError
from megatron_alive.evaluation.eval_set import Turn
from megatron_alive.objective.samples import Ids
from megatron_alive.selfplay.prompts import Prompts
from megatron_alive.text.chat import ChatFormat
from megatron_alive.text.templates import Piece, fill, parse
from megatron_alive.text.thinking import Written, read_text
from megatron_alive.text.tokenizer import PROBE

INSTRUCTION = "Reason step by step, and put {} in \\boxed{{}}."


def usual_template(wanted: str) -> str:
    """Returns the message that asks for `wanted` in a box."""
    return "{question}\n\n" + INSTRUCTION.format(wanted)


class QuestionPrompts:
    """Fills a template with a question, and formats it in the model's style.

    In the plain style, the template stands between `Question:` and the start of an answer, unless it `is_whole`.
    """

    def __init__(self, prompts: Prompts, template: str, is_whole: bool, feedback: str = "") -> None:
        self._tokenizer = prompts.tokenizer
        self._thinking = prompts.config.thinking
        self._chat = ChatFormat(self._tokenizer, self._thinking) if prompts.chat else None
        self._template = parse(template)
        self._is_whole = is_whole
        self._feedback = fill(parse(prompts.config.fcp.prefix), {"critique": feedback}) if feedback else []

    def build(self, question: str, earlier_turns: Sequence[Turn]) -> Ids:
        message = fill(self._template, {"question": question})
        if self._chat is None:
            pieces = self._plain(message, earlier_turns)
        elif earlier_turns:
            pieces = self._conversation(self._feedback + message, earlier_turns)
        else:
            pieces = self._chat.prompt(self._feedback + message)
        return self._tokenizer.encode_pieces(pieces)

    def decode(self, sampled: Sequence[int]) -> Written:
        return self._chat.read(sampled) if self._chat else read_text(self._tokenizer.decode(sampled))

    def _plain(self, message: list[Piece], earlier_turns: Sequence[Turn]) -> list[Piece]:
        start = [Piece(self._tokenizer.plain_start())]
        start += [Piece(f"{turn.content}\n\n", "turn") for turn in earlier_turns]
        start += self._feedback
        if self._is_whole:
            return [*start, *message]
        return [*start, Piece("Question: "), *message, Piece("\nAnswer: Let's think step by step.")]

    def _conversation(self, message: list[Piece], earlier_turns: Sequence[Turn]) -> list[Piece]:
        """Renders the turns with a probe for each content, so that the contents can then be filled in as text."""
        roles = [*(turn.role for turn in earlier_turns), "user"]
        rendered = self._tokenizer.render_turns([{"role": role, "content": PROBE} for role in roles], self._thinking)
        first, *rest = rendered.split(PROBE)
        if len(rest) != len(roles):
            raise UserError(
                f"The chat template in {self._tokenizer.folder} does not write each of the turns {', '.join(roles)} "
                "once. Name a column that holds only the question, or set prompts.style=plain."
            )
        contents = [*([Piece(turn.content, "turn")] for turn in earlier_turns), message]
        pieces = [Piece(first)]
        for content, after in zip(contents, rest, strict=True):
            pieces += [*content, Piece(after)]
        return pieces
