"""Turns QuestBench's rows into questions. Its lists are Python literals, or else lines of text."""

from collections.abc import Iterable
from string import ascii_lowercase
from typing import Any

from megatron_alive.corpus.columns import literal

NO_QUESTION = "No questions needed."
BLOCKS = """\
A robot arm moves the blocks {blocks}. It has four actions:
- pick-up x needs (clear x), (ontable x) and (handempty). It ends those, and makes (holding x) true.
- put-down x needs (holding x). It ends that, and makes (clear x), (ontable x) and (handempty) true.
- stack x y needs (holding x) and (clear y). It ends those, and makes (clear x), (on x y) and (handempty) true.
- unstack x y needs (on x y), (clear x) and (handempty). It ends those, and makes (holding x) and (clear y) true.

This much is known of the present state:
{conditions}

The goal is:
{goals}

You may ask one question, to settle which plan is the shortest way to the goal. Which do you ask?
{options}"""
LOGIC = """\
These rules hold:
{rules}

This is known:
{facts}

You need to find out whether Alice is {goal}. You may ask whether Alice has one attribute{barred}. Which attribute \
settles the matter, whatever the reply? If it is settled already, answer "End questioning"."""


def logic(row: dict[str, Any]) -> tuple[str, list[str]]:
    """Returns a Logic-Q question and its right answers. Each rule is a clause: negated premises, and a conclusion."""
    rules = []
    for clause in literal(row["rules"]):
        premises = sorted(word.removeprefix("not ") for word in clause if word.startswith("not "))
        (conclusion,) = (word for word in clause if not word.startswith("not "))
        rules.append(f"If Alice is {' and '.join(premises)}, then Alice is {conclusion}.")
    facts = [f"Alice is {word}." for word in literal(row["known_facts"])]
    facts += [f"Alice is not {word}." for word in literal(row["known_untrue_facts"])]
    barred = ", ".join(sorted(set(literal(row["cannot_ask_facts"]))))
    exception = f", other than {barred}" if barred else ""
    text = LOGIC.format(rules=_lines(rules), facts=_lines(facts), goal=row["goal"], barred=exception)
    return text, sorted(literal(row["gt_qs"]))


def planning(row: dict[str, Any]) -> tuple[str, list[str]]:
    """Returns a Planning-Q question, and the numbers of its right options."""
    facts = sorted(literal(row["all_qs"]))
    questions = [fact if fact == NO_QUESTION else f"Is {fact} true?" for fact in facts]
    options = "\n".join(f"{number}. {question}" for number, question in enumerate(questions))
    conditions = _lines(_facts(row["conditions"]))
    goals = _lines(_facts(row["goals"]))
    blocks = ", ".join(ascii_lowercase[: int(row["num_vars"])])
    text = BLOCKS.format(blocks=blocks, conditions=conditions, goals=goals, options=options)
    return text, [str(facts.index(fact)) for fact in sorted(literal(row["gt_qs"]))]


def _facts(value: Any) -> Iterable[str]:
    """Returns the facts in a cell, which has one on each line. A copy of the data may hold them as a list."""
    if isinstance(value, str) and not value.lstrip().startswith(("[", "{", "set(", "frozenset(")):
        return filter(None, map(str.strip, value.splitlines()))
    return literal(value)


def _lines(items: Iterable[str]) -> str:
    return "\n".join(sorted(set(items))) or "Nothing."
