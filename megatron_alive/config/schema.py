"""Every setting, with its type, default and meaning. docs/configuration.md is generated from this file."""

import math
import re
from collections.abc import Callable
from datetime import date
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, WrapValidator
from pydantic_core import PydanticCustomError

from megatron_alive.config.gpus import as_gigabytes, standard_name
from megatron_alive.config.traits import Free, Function, Trait
from megatron_alive.models.adapters import Lora, Target
from megatron_alive.text import default_prompts
from megatron_alive.text.templates import HINTS, after_or_instead

Count = Annotated[int, Field(ge=1)]
Whole = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(gt=0, le=1)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Beta = Annotated[float, Field(ge=0, lt=1)]
Band = tuple[Annotated[float, Field(ge=0, lt=1)], Annotated[float, Field(gt=1)]]
Name = Annotated[str, Field(min_length=1)]
Day = Annotated[str, BeforeValidator(lambda value: date.fromisoformat(str(value)).isoformat() if value else "")]
FileFormats = Annotated[
    tuple[Literal["all", "json", "csv", "arrow", "text", "code", "html", "pdf"], ...],
    BeforeValidator(lambda value: value.split(",") if isinstance(value, str) else value),
]

# What an OpenAI-compatible API takes where a request names no temperature.
USUAL_TEMPERATURE = 1.0
OPENAI_URL = re.compile(r"https://([a-z]+\.)?api\.openai\.com(:443)?(/.*)?", re.IGNORECASE)
# (clip_low, clip_high) for each algorithm: the paper's, and verl's for CISPO.
USUAL_CLIPS = {"grpo": (0.2, 0.28), "gspo": (3e-4, 4e-4), "cispo": (0.2, 0.2)}
Gpu = Annotated[str, BeforeValidator(standard_name)]
Term = Literal["constructor", "solver", "fcp", "distill", "sft", "sdpo", "retry", "reviewer"]
Preset = Literal["wikipedia", "big-math", "webinstruct", "numinamath", "code-contests", "swe-smith"]
CONSTRUCTORS = ("policy", "random", "questions", "frozen", "decoupled", "external")
# The settings of a role that make up its prompt, and are written for each other.
WORDING = ("template", "examples", "reply_start", "pattern")
UNIT_TESTS = "megatron_alive.rewards:unit_tests"
JUDGE = Function(("answer", "target"), ("auto", "exact", "number", "letter", "formula"))


class Section(BaseModel):
    """Holds a group of settings. It is immutable, refuses unknown keys, and takes descriptions from docstrings."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False)


class ModelConfig(Section):
    path: Free[Annotated[str, Trait.MODEL]] = ""
    """The model to train, which is required: a hub name, a Hugging Face folder, or a Megatron checkpoint written by
    this project.
    """
    dtype: Literal["float32", "bfloat16"] = "bfloat16"
    """The precision of training, generation and the exported model. Master weights, gradients and the router's scores
    are always float32.
    """
    float32_head: bool = False
    """Keeps the output layer's product in float32, in the trainer and in the servers, instead of rounding the logits to
    `dtype`. The weights stay in `dtype`.
    """


class SourceConfig(Section):
    path: Free[Annotated[str, Trait.DATA]] = ""
    """The corpus to train on: a file, folder or glob; a hub dataset as `hf:owner/name`; `builtin:sample`, a small
    model-written corpus; or `builtin:equations`, a generated one.
    """
    preset: Free[Preset | None] = None
    """Selects one of the paper's corpora and the way to read its columns. It is loaded from the hub, or from `path` if
    that is set.
    """
    subset: Free[str] = ""
    """The subset (configuration name) to load when the corpus is a hub dataset."""
    split: Free[Name] = "train"
    """The split to load when the corpus is a hub dataset."""
    formats: Free[FileFormats] = ()
    """Which formats of file are read from a folder or glob. Give one or a list; `arrow` includes Parquet.
    If unset, all are read, except source files in a folder whose other files are only JSON, CSV, Parquet or Arrow.
    """
    column: Free[str] = ""
    """The column that holds each document's text or chat, or a [path](guides/corpora.md#nested-columns) into a nested
    column, such as `page.body`. If unset, the column is found by its [usual name](guides/corpora.md#columns).
    """
    template: Free[str] = ""
    """A template that builds each document's text from several columns, such as `{title}: {text}`."""
    question: Free[str] = ""
    """The column or dotted path that holds a record's question, if its name is unusual. It may also be a template over
    several columns, such as `{question} {options}`.
    """
    solution: Free[str] = ""
    """The column or dotted path that holds a record's worked solution, if its name is unusual."""
    answer: Free[str] = ""
    """The column or dotted path that holds a record's final answer, if its name is unusual."""
    records: Free[str] = ""
    """The name of the list that holds the records, in a JSON file that is one object with other text in it too."""
    encoding: Free[str] = ""
    """The text encoding of the corpus's files. If unset, UTF-8, UTF-16 or UTF-32 is detected from each file."""

    @property
    def reading(self) -> dict[str, Any]:
        """Returns the settings that change how the source is read. Each combination of them has its own index."""
        return self.model_dump(include=SourceConfig.model_fields.keys() - {"path"})


class WeightedSource(SourceConfig):
    weight: Positive = 1.0
    """This source's share of the chunks, relative to the weights of the other sources."""


class DataConfig(SourceConfig):
    sources: Free[Annotated[tuple[WeightedSource, ...], Trait.DATA]] = ()
    """A list of sources to mix, in place of a single one. Each entry takes the keys from `path` to `encoding`, and a
    `weight` that sets its share of the chunks.
    """
    max_tokens: Annotated[int, Field(ge=8)] = 1024
    """The most tokens in a document. Longer documents are cut into chunks, at paragraph or sentence ends where there
    are any.
    """
    question_in_every_chunk: bool = True
    """When a question-and-answer record is cut, each chunk of its solution begins with the question."""
    decontaminate: bool = True
    """Documents that [hold a question](guides/corpora.md#benchmark-questions) of `eval.benchmarks` or
    `eval.scored_later` are left out of training, and counted.
    """
    cache: Free[Annotated[str, Trait.FOLDER]] = ""
    """The folder that keeps an indexed copy of each source of 32 MB or more, so that it is read only once. If unset, it
    is `~/.cache/megatron-alive/corpora`.
    """


class SelfPlayConfig(Section):
    documents_per_step: Count = 8
    """How many documents each training step takes from the corpus (D)."""
    tasks_per_document: Count = 8
    """How many tasks the constructor makes from each document (M). A task is the document with one span hidden, which
    is called the target. These tasks form one advantage group, so training the constructor needs at least 2.
    """
    solutions_per_task: Count = 16
    """How many solutions the solver samples for each task (N), like `rollout.n` in verl. Training the constructor or
    the solver needs at least 2.
    """
    constructor: Annotated[Name, Function(("document", "rng"), CONSTRUCTORS)] = "policy"
    """Who makes the tasks. `policy` is the model being trained, `random` hides random spans, and `questions` takes the
    corpus's own fixed questions. `frozen` is a second model that does not train, `decoupled` is a second model that
    trains separately, and `external` is a model behind an API; the `constructor` section sets these up.
    `module:function` names your own task source.
    """
    task: Literal["span", "problem"] = "span"
    """What a constructor writes. A `span` is hidden in a document, and is the target. A `problem` needs no corpus, and
    its target is the answer that the solver [gives most often](guides/experiments.md#r-zero).
    """
    votes: Annotated[int, Field(ge=2)] = 10
    """How many answers are sampled to find a problem's target. They are not trained on."""
    agreement: tuple[Fraction, Fraction] = (0.3, 0.8)
    """A problem gets solutions to train on only if its target's fraction of the votes is within these two bounds."""
    solver: Literal["policy", "given"] = "policy"
    """Who solves the tasks. `policy` samples from the model being trained. `given` takes each fixed question's own
    solution from the corpus, and so needs no server.
    """
    reviewer: Literal["policy", "teacher", "none"] = "policy"
    """Who writes a critique and a score for each solution, after any teacher warm-up. With `none` there are no reviews,
    and the solver's reward is exact match alone.
    """
    reviews: Literal["trusted", "all"] = "trusted"
    """Which reviews are written and count. With `trusted`, only [those that can help](method.md#the-gate-on-reviews),
    and only as far as the reviewer tells the run's right solutions from its wrong ones. With `all`, as in the paper,
    every solution is reviewed and every review counts in full.
    """
    matcher: Annotated[Name, Function(("answer", "target"), ("auto", "exact"))] = "auto"
    """How an answer is checked against its target. `exact` is exact match. `auto` also compares formulas by value, in
    documents of the maths presets. A `module:function` takes the answer and the target, and returns whether they match.
    """
    solver_reward: Annotated[Name, Function(("solution",), ("paper",))] = "paper"
    """A solution's reward: `paper` for its match plus the weighted review score, or [your
    own](guides/extending.md#a-reward) `module:function`, which takes a solution and returns a number or a dict of named
    parts.
    """
    run_tests: bool | None = None
    """Whether a fixed question whose record has [tests](guides/code.md#training-on-tests) asks for a program, which
    matches if it passes them. If unset, that is so when `solver_reward` is `megatron_alive.rewards:unit_tests`.
    """
    constructor_reward: Annotated[Name, Function(("task",), ("paper",))] = "paper"
    """A task's reward: `paper` for 1 minus its accuracy, and 0 if nothing solved it, or [your
    own](guides/extending.md#a-reward) `module:function`, which takes a task and returns a number or a dict of named
    parts.
    """
    replace_repeats: bool = True
    """When a model names a span that an earlier task of the document hides, [a random span](method.md#repeats) is
    played in its place, and the constructions that named the span share its reward.
    """
    repeat_penalty: NonNegative = 0.0
    """A task's reward is lowered by this times the [fraction of tasks that are like it](method.md#optional-guards)."""
    hide_target_from_fcp: bool = True
    """Masks the target and the solution's own answer in the critique of FCP's prompt, so that the model cannot learn
    to copy either from there.
    """
    second_attempts: Whole = 0
    """How many of a task's wrong solutions are [tried again](method.md#second-attempts) with their critique. Above 0,
    the `retry` term trains wherever the `solver` term does.
    """
    retry_control: bool = False
    """Repeats each second attempt with another task's critique, to [measure](method.md#second-attempts) what the
    critiques tell. These attempts are not trained on, but they take time, and count as generated tokens.
    """
    shuffle_reviews: bool = False
    """Shuffles the reviews at random among each task's solutions. This is a control, whose reviews tell nothing."""
    feedback: str = ""
    """A positive critique under which solutions are sampled. They then get FCP's prompt instead of the solver's."""
    random_words: Count = 5
    """The longest span that the `random` constructor hides, or that replaces a repeat, in words. In a script without
    spaces, each character counts as a word.
    """
    temperature: Annotated[float, Field(ge=0.01)] = 1.0
    """The sampling temperature of rollouts. The trainer also uses it for the log-probabilities of the `constructor` and
    `solver` terms. There is no top-k or penalty.
    """
    top_p: Share = 1.0
    """Rollouts sample each token from the likeliest ones whose probabilities add up to this. 1 means all tokens."""
    mask: Name = "[MASK]"
    """The text that replaces the hidden span in the solver's prompt. It is numbered (`[MASK2]`) in a document that
    already contains it.
    """
    max_masked_share: Share = 0.5
    """The largest fraction of a document's characters that a task may hide. A span whose occurrences together cover
    more makes the task invalid.
    """
    max_occurrences: Whole = 0
    """A span that occurs more often than this in its document makes the task invalid. 0 means no limit."""
    case_sensitive: bool | None = None
    """Whether exact match tells upper case from lower case. If unset, it does so only for records whose
    [columns](guides/corpora.md#columns) are those of a code dataset.
    """
    long_target_tokens: Count = 16
    """A target with at least this many tokens counts as long, and gets `score_weight_long` instead of
    `score_weight_short`.
    """
    score_weight_long: NonNegative = 1.0
    """The weight of the reviewer's score in the solver's reward when the target is long (λ1). The reward is the match,
    0 or 1, plus this weight times the score.
    """
    score_weight_short: NonNegative = 0.6
    """The weight of the reviewer's score in the solver's reward when the target is short (λ1)."""

    def keeps_case(self, is_code: bool) -> bool:
        """Returns whether exact match is case-sensitive for a document of this kind."""
        return is_code if self.case_sensitive is None else self.case_sensitive

    def gives_samples_for(self, term: str) -> bool:
        """Tells whether these roles write what a loss term trains on."""
        possible = {
            "constructor": self.constructor in ("policy", "decoupled"),
            "solver": self.solver == "policy",
            "fcp": self.reviewer != "none",
            "distill": self.reviewer == "teacher",
            "sft": True,
            "sdpo": self.solver == "policy",
            "retry": self.reviewer != "none" and self.second_attempts > 0,
            "reviewer": self.reviewer == "policy" and self.solver_reward == "paper",
        }
        return possible[term]

    @property
    def runs_tests(self) -> bool:
        """Returns whether the solver writes programs that are run against their records' tests."""
        is_asked_for = self.solver_reward == UNIT_TESTS if self.run_tests is None else self.run_tests
        return is_asked_for and self.solver == "policy"

    @property
    def cuts_documents(self) -> bool:
        """Returns whether tasks are made from chunks of documents, rather than from whole fixed questions."""
        return self.constructor != "questions"

    @property
    def tasks_per_record(self) -> int:
        """Returns how many tasks one record of the corpus gives. A fixed question is a single task."""
        return self.tasks_per_document if self.cuts_documents else 1

    @property
    def records_per_step(self) -> int:
        """Returns how many records a step takes: D documents, or D × M fixed questions, which give as many tasks."""
        return self.documents_per_step * self.tasks_per_document // self.tasks_per_record


class Example(Section):
    """Holds one worked example of a role: a value for each field of its template, and the reply to imitate."""

    fields: dict[str, str]
    reply: Name


class RoleConfig(Section):
    template: Name
    examples: tuple[Example, ...]
    reply_start: str
    pattern: Name
    stop: tuple[Name, ...]
    max_tokens: Count


class ConstructorConfig(RoleConfig):
    template: Name = default_prompts.CONSTRUCTOR
    """The prompt that asks the constructor to choose a span to hide. Its one field is `{document}`."""
    examples: tuple[Example, ...] = ()
    """[Worked examples](guides/prompts.md#examples-and-first-words) that precede the prompt, as earlier chat turns or
    as text. Each has the `fields` of the template, and a `reply`.
    """
    reply_start: str = ""
    """The first words of the constructor's reply. They end its prompt, and so are read with the reply but not trained.
    """
    pattern: Name = default_prompts.tagged("span")
    """A regular expression whose one group reads the span from the constructor's output. The last match counts."""
    stop: tuple[Name, ...] = ("</span>",)
    """Stop strings that end the constructor's output in the plain prompt style. In the chat style the model ends its
    own turn.
    """
    max_tokens: Count = 1024
    """The most tokens that the constructor may generate for one task."""


class SolverConfig(RoleConfig):
    template: Name = default_prompts.SOLVER
    """The prompt that asks the solver for the hidden span. Its fields are `{query}` (the document with the span
    masked), `{mask}` and `{lead_in}` (the five words before the first mask).
    """
    examples: tuple[Example, ...] = ()
    """Worked examples for the solver, in the form of the constructor's. FCP's prompt starts with them too."""
    reply_start: str = ""
    """The first words of the solver's reply. They also end FCP's prompt."""
    pattern: Name = default_prompts.tagged("answer")
    """A regular expression whose one group reads the answer from the solver's output. It should match the answer's end
    too, so that an answer that was cut off counts as no answer.
    """
    stop: tuple[Name, ...] = ("</answer>",)
    """Stop strings that end the solver's output in the plain prompt style. In the chat style the model ends its own
    turn.
    """
    max_tokens: Count = 2048
    """The most tokens that the solver may generate for one solution."""


class ReviewerConfig(RoleConfig):
    template: Name = default_prompts.REVIEWER
    """The prompt that asks the reviewer to critique and score a solution. It has the fields of the solver's template,
    and also `{solution}` (the solver's output), `{answer}` (the answer read from it) and `{target}` (the hidden span).
    """
    examples: tuple[Example, ...] = ()
    """Worked examples for the reviewer, in the form of the constructor's."""
    reply_start: str = ""
    """The first words of the reviewer's reply."""
    pattern: Name = default_prompts.tagged("score")
    """A regular expression whose one group reads the score, a number from 0 to 1, from the reviewer's output. The rest
    of the output, without the match, is the critique.
    """
    stop: tuple[Name, ...] = ("</score>",)
    """Stop strings that end the reviewer's output in the plain prompt style. In the chat style the model ends its own
    turn.
    """
    max_tokens: Count = 1024
    """The most tokens that the reviewer may generate for one review."""


class FeedbackConfig(Section):
    template: Name = default_prompts.FCP
    """The prompt of the feedback-conditioned policy (FCP) term, which trains the model to write a solution given that
    solution's critique. It has the fields of the solver's template, and also `{critique}`. Training computes any prefix
    that it shares with the solver's prompt only once.
    """
    feedback_first: bool = False
    """Makes FCP's prompt `prefix` and then the solver's template, in place of `template`."""
    prefix: Name = "<EF>{critique}</EF>\n"
    """What precedes the solver's template with `feedback_first`, and a benchmark's question with `eval.feedback`."""


class PromptsConfig(Section):
    style: Literal["auto", "chat", "plain"] = "auto"
    """How prompts are formatted: `chat` uses the tokenizer's chat template, and `plain` uses `plain_format`. `auto`
    means `chat` for a chat model and `plain` for a [base model](guides/prompts.md#base-models), even one with a chat
    template.
    """
    plain_format: Name = "{prompt}\n\nResponse:\n"
    """The text that surrounds every prompt in the plain style. `{prompt}` stands for the role's filled template."""
    system: str = ""
    """A system message for every role, whoever plays it. In the plain style it stands before each prompt. If unset, the
    chat template's own default applies. Benchmarks do not get it.
    """
    thinking: bool | Literal["low", "medium", "high"] | None = None
    """Turns thinking on or off, by [the chat template's switch](guides/prompts.md#thinking). A word turns it on with
    that reasoning effort, for a model such as gpt-oss. If unset, the template's own default applies.
    """
    constructor: ConstructorConfig = ConstructorConfig()
    solver: SolverConfig = SolverConfig()
    reviewer: ReviewerConfig = ReviewerConfig()
    fcp: FeedbackConfig = FeedbackConfig()
    question: Name = "{question}\n\nAnswer: {mask}"
    """The template that turns a fixed question from the corpus into the solver's `{query}`, when `selfplay.constructor`
    is `questions`.
    """
    given_solution: Name = "{solution}\n<answer>{answer}</answer>"
    """The template that turns a record's own solution into the response to train on, when `selfplay.solver` is `given`.
    """

    solution_hint: Name = "\n\nThis solution is right:\n{solution}\n\nNow give your own."
    """What follows the solver's template for the `sdpo` term's slow copy, if another solution of the task matches."""
    critique_hint: Name = "\n\nAn earlier attempt got this review:\n{critique}\n\nNow give a right solution."
    """What follows it if no other solution matches, but this one has a critique."""
    retry_hint: Name = default_prompts.RETRY_HINT
    """What follows the solver's template in a second attempt. Its fields are `{critique}` and `{solution}`. If it has
    `{query}` too, it replaces that template and may use its fields. That suits one which ends in a cue, like `A:`.
    """
    citation: Name = default_prompts.CITATION
    """A regular expression whose one group finds words that refer to a review. A second attempt that has such words,
    which its query lacks, is not trained on. The default knows only English.
    """
    self_review: Name = default_prompts.SELF_REVIEW
    """With `eval.self_correction`, the prompt that asks for a critique without the target. Its fields are `{question}`
    and `{solution}`. The critique has the reviewer's `max_tokens` and `stop`.
    """

    def template(self, prompt: str) -> str:
        """Returns the template of a role's prompt, of FCP's, or of the solver's with a hint."""
        if prompt in HINTS:
            return after_or_instead(self.solver.template, getattr(self, prompt))
        if prompt == "fcp" and self.fcp.feedback_first:
            return self.fcp.prefix + self.solver.template
        return getattr(self, prompt).template

    def responder(self, prompt: str) -> RoleConfig:
        """Returns the settings for the response to a prompt. After FCP's, or a hint, that is a solution."""
        return getattr(self, "solver" if prompt == "fcp" or prompt in HINTS else prompt)


class ObjectiveConfig(Section):
    terms: tuple[Term, ...] = ("constructor", "solver", "fcp")
    """The loss terms that self-play trains. `constructor` and `solver` are the policy-gradient losses of those roles.
    Three are likelihood losses: `fcp` on each solution given its critique, `distill` on the teacher's reviews, and
    `sft` on the solutions that match their target. `sdpo` is [self-distillation](guides/experiments.md#sdpo-judge).
    `reviewer` trains on [the reviewer's verdicts](method.md#training-the-reviewer). `retry` comes with
    `selfplay.second_attempts`, and need not be named.
    """
    turns: tuple[Count, Count] | None = None
    """Trains the `constructor` term alone for the first number of steps, then the other terms for the second, and so
    on. If unset, all terms train in every step.
    """
    averaging: Literal["auto", "sequence", "token"] = "auto"
    """How a term's loss is averaged. `sequence` takes the mean over each sequence, and then over the sequences. `token`
    takes one mean over all the term's tokens in the update. `auto` is `token` for the likelihood terms, where
    `sequence` would reward short outputs, and `sequence` for the others.
    """
    divide_by_deviation: bool = True
    """Divides a group's advantages by the standard deviation of its rewards. Dr. GRPO and SPICE do not."""
    drop_unsolved: bool = False
    """Drops a task's solutions from the `solver` term if none of them matches."""
    algorithm: Literal["grpo", "gspo", "cispo"] = "grpo"
    """The policy-gradient loss. GRPO has one probability ratio for each token, and GSPO has one for each sequence.
    CISPO weighs each token's log-probability by its advantage and its clipped, detached ratio, so that a clipped token
    keeps its gradient.
    """
    loss: Annotated[Name | None, Function(("tokens",))] = None
    """A `FILE:FUNCTION` of your own, which replaces the surrogate of `algorithm` in the policy terms. It takes one
    object with the flat tensors `logprobs`, `old_logprobs` and `advantages`, one value a response token, and the
    sequences' `lengths`. It returns each token's loss.
    """
    entropy_bonus: NonNegative = 0.0
    """This times the entropy of the sampled distribution, at each token of a policy term, is subtracted from the loss,
    like `entropy_coeff` in verl.
    """
    clip_low: Annotated[float, Field(ge=0, le=1)] | None = None
    """The probability ratio is clipped from below at 1 minus this value. If unset, it is 0.2 for GRPO and CISPO, and
    3e-4 for GSPO.
    """
    clip_high: NonNegative | None = None
    """The probability ratio is clipped from above at 1 plus this value. If unset, it is 0.28 for GRPO, 4e-4 for GSPO
    and 0.2 for CISPO.
    """
    updates_per_step: Count = 1
    """How many optimizer updates (mini-batches, in verl) each step makes. Each takes an equal share of consecutive
    documents. With one update the probability ratio is 1, so nothing is ever clipped.
    """
    fcp_weight: NonNegative = 0.5
    """The coefficient of the `fcp` term in the loss (λ2). That term is the likelihood of each solution given its
    critique.
    """
    distill_weight: NonNegative = 1.0
    """The coefficient of the `distill` term in the loss (λ3). That term is the likelihood of the teacher's reviews."""
    retry_weight: NonNegative = 1.0
    """The coefficient of the `retry` term. It is averaged over all solutions, tried again or not."""
    reviewer_weight: NonNegative = 1.0
    """The coefficient of the `reviewer` term. It is averaged over all solutions, reviewed or not."""
    constructor_kl: NonNegative = 0.0
    """The coefficient of the KL penalty to the starting weights on the constructor's outputs (α)."""
    solver_kl: NonNegative = 0.0
    """The coefficient of the KL penalty to the starting weights on the solver's outputs (β)."""
    kl_cap: Positive | None = None
    """The most that one token's KL estimate counts, such as verl's 10. A token beyond it gets no gradient from KL."""
    slow_rate: Fraction = 0.01
    """After each step, the `sdpo` term's slow copy of the weights moves this fraction of the way to the present ones.
    """
    importance_weights: bool = False
    """Corrects for the gap between vLLM's and the trainer's probabilities by truncated importance sampling. Each
    token's policy loss is multiplied by min(exp(old − sampler), 2), where old is the trainer's log-probability at the
    start of the step and sampler is vLLM's.
    """
    token_band: Band | None = None
    """A token gets no policy loss if exp(old − sampler), the trainer's probability over vLLM's, is outside these two
    bounds, such as `[0.5, 2]`.
    """
    sequence_band: Band | None = None
    """A sequence gets no policy loss if the geometric mean of that ratio over its tokens is outside these two bounds,
    such as `[0.95, 1.05]`.
    """
    load_balancing: NonNegative = 0.0
    """The coefficient of the MoE load-balancing loss. The coefficient in the model's own `config.json` is never used.
    """
    filter_groups: bool = False
    """Turns on DAPO's dynamic sampling. A group whose rewards are all equal is dropped from its loss term, and the step
    rolls out more documents to replace the solver's dropped groups.
    """
    max_rounds: Count = 4
    """With `filter_groups`, the most rounds of rollouts in one step. Each round takes `selfplay.documents_per_step` (D)
    documents.
    """
    shuffle_advantages: bool = False
    """Shuffles the advantages at random among the samples of each term. This is a control experiment that should learn
    nothing.
    """

    @property
    def has_kl(self) -> bool:
        return bool(self.constructor_kl or self.solver_kl)

    @property
    def has_slow_copy(self) -> bool:
        return "sdpo" in self.terms

    @property
    def clips(self) -> tuple[float, float]:
        """Returns `clip_low` and `clip_high`, with the algorithm's usual value for one that is unset."""
        usual_low, usual_high = USUAL_CLIPS[self.algorithm]
        low = usual_low if self.clip_low is None else self.clip_low
        high = usual_high if self.clip_high is None else self.clip_high
        return low, high


class OptimizerConfig(Section):
    lr: NonNegative = 7.5e-7
    """AdamW's learning rate."""
    schedule: Literal["constant", "cosine"] = "constant"
    """The learning-rate schedule after any warm-up steps. `cosine` decays towards 0 at the end of `run.steps`."""
    warmup_steps: Whole = 0
    """The learning rate rises linearly over this many steps. This is separate from the teacher's warm-up."""
    weight_decay: NonNegative = 0.01
    """AdamW's weight decay. It is not applied to norms and biases."""
    beta1: Beta = 0.9
    """AdamW's decay rate for the running mean of the gradient."""
    beta2: Beta = 0.999
    """AdamW's decay rate for the running mean of the squared gradient."""
    epsilon: Positive = 1e-8
    """The small constant that AdamW adds to its denominator."""
    max_grad_norm: Positive = 1.0
    """A gradient whose norm is larger than this is scaled down to this norm."""
    max_skipped_updates: Free[Count] = 3
    """An update whose gradient is not finite is skipped. The run stops after this many skipped updates in a row."""
    offload: Free[bool] = False
    """Keeps the master weights and Adam's state in host memory, and runs the optimizer step there. It works only when
    training on GPUs.
    """

    def rate(self, step: int, steps: int) -> float:
        """Returns the learning rate of a step, counted from 1, in a run of `steps` steps."""
        if step <= self.warmup_steps:
            return self.lr * step / self.warmup_steps
        if self.schedule == "constant":
            return self.lr
        angle = math.pi * (step - 1 - self.warmup_steps) / (steps - self.warmup_steps)
        return self.lr * (1 + math.cos(angle)) / 2


class ParallelConfig(Section):
    tensor: Count = 1
    """The trainer's tensor-parallel size (TP), with sequence parallelism. It does not split the experts."""
    pipeline: Count = 1
    """The trainer's pipeline-parallel size (PP). It need not divide the number of layers."""
    expert: Count = 1
    """The trainer's expert-parallel size (EP). It must divide both `tensor` × `data` and the number of experts."""
    data: Count = 1
    """The trainer's data-parallel size (DP). The trainer has `tensor` × `pipeline` × `data` processes."""

    @property
    def processes(self) -> int:
        return self.tensor * self.pipeline * self.data


def _switch_or(word: str) -> WrapValidator:
    """Gives one error, where pydantic would give one for each type that is allowed."""

    def check(value: object, validate: Callable[[object], object]) -> object:
        try:
            return validate(value)
        except ValidationError:
            raise PydanticCustomError("choice", f"Input should be false, true or {word}") from None

    return WrapValidator(check)


class ActorConfig(Section):
    row_tokens: Free[Count] = 8192
    """The most tokens that are packed into one micro-batch. A longer sequence gets a micro-batch to itself. It changes
    memory use but not the gradient, except for that of the load-balancing loss.
    """
    recompute: Free[Annotated[bool | Literal["auto"], _switch_or("auto")]] = False
    """Recomputes each layer's activations in the backward pass, to save memory. `auto` keeps those of as many layers as
    it [measures to fit](scale/scaling.md#recomputation), and the logits too. If it still runs out of memory, the run
    goes on from its last checkpoint with more recomputation. On a CPU it means `true`.
    """
    kernels: Free[Literal["auto", "transformer_engine", "torch"]] = "auto"
    """Which kernels the trainer's layers use. On a GPU, `auto` takes Transformer Engine and FlashAttention 3 if they
    are installed, and PyTorch otherwise. `transformer_engine` also refuses to run where that is not available.
    """
    compile: Free[Annotated[bool | Literal["auto"], _switch_or("auto")]] = "auto"
    """Fuses norms, rotation, activations and the softmax with `torch.compile`, which needs a C++ compiler and slows the
    first step. `auto` does so on a GPU only.
    """
    dispatcher: Free[Literal["alltoall", "flex"]] = "alltoall"
    """How tokens reach the experts of other ranks. `flex` uses DeepEP, and needs it, Transformer Engine, bfloat16, and
    NVLink between the ranks of an expert-parallel group.
    """
    overlap_communication: Free[bool] = False
    """Sums gradients over the ranks during the backward pass, and gathers new weights during the next forward pass.
    It has no effect with LoRA.
    """
    replay_routing: Annotated[bool | Literal["sampler"], _switch_or("sampler")] = False
    """In an MoE, `true` makes the later updates of a step send each token to the experts that the trainer chose when it
    computed the old log-probabilities. With `sampler`, all updates use [those that vLLM
    chose](scale/scaling.md#keeping-an-moe-stable).
    """
    freeze_router: bool = False
    """Keeps the weights of an MoE's routers fixed during training."""
    timeout_seconds: Free[Positive] = 900
    """The run ends with an error if a rank gives no sign of life, or no rank makes any progress, for this many seconds.
    An update or a save may take longer, as long as it advances.
    """

    def replays_sampler_routes(self, experts: int) -> bool:
        """Tells whether a model with so many experts is trained on vLLM's routes. A dense one has none."""
        return self.replay_routing == "sampler" and experts > 0


class LoraConfig(Section):
    rank: Annotated[int, Field(ge=0, le=1024)] = 0
    """Trains [LoRA adapters](guides/models.md#lora) of this rank, and freezes the model. With 0, the whole model
    trains.
    """
    alpha: Positive = 32
    """An adapter's product is multiplied by `alpha` / `rank`."""
    targets: Annotated[tuple[Target, ...], Field(min_length=1)] = ("attention", "mlp", "experts")
    """The projections that get adapters. `mlp` means dense MLPs and shared experts, and `experts` the routed ones."""

    @property
    def adapters(self) -> Lora | None:
        return Lora(self.rank, self.alpha, frozenset(self.targets)) if self.rank else None


class RolloutConfig(Section):
    servers: Count = 1
    """How many vLLM servers to start."""
    tensor: Count = 1
    """The tensor-parallel size of each vLLM server."""
    expert_parallel: bool | None = None
    """Gives each of a server's `rollout.tensor` GPUs some whole experts, and not a slice of every expert. If unset, it
    is on only where FP8 needs it.
    """
    urls: Annotated[tuple[Name, ...], Trait.ADDRESS] = ()
    """The addresses of servers that are already running, from `alive serve`. The run uses them instead of starting its
    own.
    """
    python: str = ""
    """The Python interpreter of the environment in which vLLM is installed. If unset, it is `$ALIVE_VLLM_PYTHON`, or
    else the interpreter that runs `alive`.
    """
    colocate: bool = False
    """Has the trainer and the servers take turns on the same GPUs. The servers sleep during the update, and the trainer
    moves its state to host memory while they generate. This is implied on a machine with one GPU.
    """
    memory_share: Share | None = None
    """The fraction of each GPU's memory that a server may use for its weights and KV cache (vLLM's
    `gpu_memory_utilization`). If unset, it is 0.85. With `rollout.colocate` it is 0.8, or 0.4 each for two models.
    """
    cpu_cache_gb: Count = 2
    """The size of each server's KV cache in GB, when it runs without a GPU."""
    max_requests: Count = 512
    """The most requests that may be in flight to one server."""
    quantization: Literal["none", "fp8"] = "none"
    """With [`fp8`](guides/models.md#fp8) the servers quantise the weights that they are sent, but for the embeddings,
    the head, norms, routers and gates. Importance weights then correct for the difference from the trainer.
    """
    speculative_tokens: Whole = 0
    """How many tokens a server guesses ahead, by finding the last few earlier in the sequence ([n-gram speculative
    decoding](guides/models.md#speculative-decoding)). The distribution stays the same. 0 turns it off.
    """
    transport: Literal["auto", "nccl", "files"] = "auto"
    """How the weight sync sends weights to the servers. `auto` uses NCCL when the servers and the trainer have GPUs of
    their own, GPU memory that both map with `rollout.colocate`, and files otherwise.
    """
    bucket_mb: Positive = 512
    """The weight sync sends tensors in buckets of about this many MB, and on a CPU of at most 32."""
    max_staleness: Whole = 0
    """How many steps the rollouts may lag behind the trained weights. 0 is on-policy. With K, the servers play up to K
    steps ahead of the one in training and get new weights in mid-generation. Importance weights correct for the lag.
    """
    max_logprob_gap: Positive = 0.25
    """The run stops when vLLM's and the trainer's log-probabilities differ by more than this many nats, on average over
    a step's tokens.
    """
    timeout_seconds: Positive = 900
    """A server that has work but gives no answer for this many seconds is taken to be hung, and is restarted."""
    arguments: Annotated[tuple[Name, ...], Trait.PASSED_ON] = ()
    """Extra command-line arguments for `vllm serve`, such as `[--max-num-seqs=256]`."""


class EndpointConfig(Section):
    url: Free[Annotated[str, Trait.ADDRESS]] = ""
    """The base URL of the OpenAI-compatible API that serves this model, such as `https://api.example.com/v1`."""
    model: str = ""
    """The name by which the API knows the model."""
    key_variable: Free[Annotated[str, Trait.KEY_VARIABLE]] = ""
    """The name of the environment variable that holds the API key. If unset, OpenAI's own API gets `OPENAI_API_KEY`,
    and any other gets [no key](guides/teacher.md#keys).
    """
    max_tokens: Count = 2048
    """The most tokens in one reply from the API, including any thinking."""
    temperature: NonNegative | None = None
    """The sampling temperature to ask the API for. If unset, none is sent, since many thinking models refuse one."""
    options: Annotated[dict[str, Any], Trait.PASSED_ON] = Field(default={})
    """Extra fields for each API request. A null removes a field, as in `{max_tokens: null, max_completion_tokens:
    4096}`. They are stored with the run, so a key among them is refused.
    """
    max_requests: Free[Count] = 32
    """The most requests that may be in flight to the API."""
    timeout_seconds: Free[Positive] = 300
    """How many seconds to wait for the reply to one API request."""
    patience_seconds: Free[NonNegative] = 900
    """Failed API requests are retried. When they have failed for this many seconds with no success in between, the run
    saves and stops.
    """
    max_total_tokens: Free[Whole] = 0
    """The run saves and stops when the API's prompts and replies have used this many tokens in all. 0 means no limit.
    """

    @property
    def is_openai(self) -> bool:
        return bool(OPENAI_URL.fullmatch(self.url))

    @property
    def key_source(self) -> str:
        """Returns the variable whose value this API gets as its key. That is empty if it gets none."""
        return self.key_variable or ("OPENAI_API_KEY" if self.is_openai else "")


class TeacherConfig(EndpointConfig):
    template: str = ""
    """The prompt that asks the teacher, an external model, to review a solution. It has the same fields as
    `prompts.reviewer.template`, which is used if this is unset.
    """
    warmup_steps: Whole = 256
    """How many steps at the start of the run are the warm-up, in which the teacher writes the reviews and the policy
    learns to imitate them. They count towards `run.steps`. There is no warm-up unless `teacher.model` is set.
    """
    warmup_trains: Literal["distill", "all"] = "distill"
    """Which loss terms train during the warm-up. `distill` trains only on the teacher's reviews. `all` adds
    `objective.terms`, which is the other way to read the paper's Eq. 14.
    """
    reviews_per_step: Whole = 0
    """The teacher reviews at most this many of a step's solutions, drawn at random. 0 means all of them."""
    stage: Free[Literal["live", "generate", "train"]] = "live"
    """Which stage of the [staged warm-up](guides/teacher.md#in-three-stages) `alive launch` runs. `generate` writes the
    solutions to be reviewed, and `train` trains on the stored reviews. `live` is not staged: it calls the teacher
    during training.
    """


class SecondModelConfig(EndpointConfig):
    path: Free[Annotated[str, Trait.MODEL]] = ""
    """The second model, which makes the tasks when `selfplay.constructor` is `frozen` or `decoupled`. If unset, it is
    `model.path`. The API settings from `url` to `max_total_tokens` apply only to an `external` constructor.
    """
    servers: Free[Count] = 1
    """How many vLLM servers to start for the second model. Its servers, and its trainer if it is `decoupled`, have the
    same parallel layout as the policy's.
    """
    urls: Free[Annotated[tuple[Name, ...], Trait.ADDRESS]] = ()
    """The addresses of servers for the second model that are already running, as `rollout.urls` is for the policy."""


class CustomBenchmark(Section):
    """Says how one benchmark is read, asked and judged. The description of `eval.custom` explains the keys."""

    question: str = ""
    answer: str = ""
    options: str = ""
    judge: Annotated[Name, JUDGE] = "auto"
    prompt: str = ""
    pattern: str = ""
    samples: Count | None = None
    subset: str = ""
    split: Name = "test"


class LiveCodeBenchConfig(Section):
    release: Annotated[str, Field(pattern=r"^(release_v[1-9]|v[1-9](_v[1-9])?)$")] = "release_v6"
    """Which of [LiveCodeBench's releases](guides/code.md#livecodebench) is read from the hub. `release_v6` has every
    problem up to that release, `v6` only those that it added, and `v5_v6` those that the two added.
    """
    start_date: Day = ""
    """Leaves out the problems of contests before this day, such as `2025-02-01`."""
    end_date: Day = ""
    """Leaves out the problems of contests after the start of this day, as the official harness does."""


class EvalConfig(Section):
    benchmarks: Free[tuple[Name, ...]] = ()
    """The [benchmarks](guides/evaluation.md#benchmarks) that a run scores before its first step and after its last. A
    name that is not built in is [your own](guides/evaluation.md#your-own-benchmark), and needs a file in `data`.
    """
    scored_later: Free[tuple[Name, ...]] = ()
    """Benchmarks that the run does not score, but whose questions it keeps out of training all the same, since its
    weights will be scored on them. `data` and `custom` apply to them too.
    """
    heldout_documents: Whole = 0
    """How many documents of the corpus are held out of training. The model is scored on fixed masked spans in them, at
    the same steps as on the benchmarks.
    """
    heldout_share: Share = 1.0
    """The largest fraction of a source's documents that is held out. A small one then gives fewer than its part of
    `heldout_documents`. The GPU recipes set 0.1.
    """
    every: Free[Whole] = 0
    """Also evaluates at this interval, in steps. With 0, a run evaluates only at its start and its end."""
    stop_on_decline: Free[bool] = True
    """The run saves and [stops](guides/runs.md#when-a-run-gives-up) when its held-out score is clearly below its first
    one twice in a row.
    """
    masks_per_document: Count = 4
    """The most masked spans that are scored in each held-out document."""
    masks_by: Annotated[Name, Function(("document", "rng"), ("random",))] = "random"
    """How the spans in held-out documents are chosen: `random`, or a `module:function` that names a
    [task source](guides/extending.md#a-task-source-or-a-matcher).
    """
    mask_words: Count = 1
    """The longest span that `random` masks in a held-out document, in words."""
    data: Annotated[dict[str, Name], Trait.DATA] = Field(default={})
    """Maps a benchmark to its file or hub dataset, as in `{gsm8k: test.jsonl}`. For a built-in benchmark, that replaces
    the usual dataset.
    """
    custom: dict[str, CustomBenchmark] = Field(default={})
    """Maps a benchmark to [how it is read, asked and judged](guides/evaluation.md#your-own-benchmark), as in
    `{mine: {judge: number}}`. `question`, `answer` and `options` name columns. `judge` is `auto`, `exact`, `number`,
    `letter`, `formula` or `FILE:FUNCTION`. `prompt` is a template with `{question}`, and `pattern` is a regular
    expression that reads the answer. `samples` overrides `eval.samples`. `subset` and `split` choose from a hub
    dataset.
    """
    limit: Whole = 0
    """Scores only this many questions of each benchmark, always the same ones. 0 means all of them."""
    samples: Count | None = None
    """How many answers are sampled for each question (k). The question's score is their mean. If unset, it is 32 for
    AIME and 10 for LiveCodeBench, unless `temperature` is 0, and 1 otherwise.
    """
    temperature: NonNegative | None = None
    """The sampling temperature of evaluation. If unset, it is 0 when `samples` is 1, and 0.7 otherwise, but always 0.2
    for LiveCodeBench.
    """
    top_p: Share = 1.0
    """Evaluation samples each token from the likeliest ones whose probabilities add up to this. 1 means all tokens, but
    for LiveCodeBench its own 0.95.
    """
    max_tokens: Count = 4096
    """The most tokens in an answer to a benchmark's question. Held-out spans use `prompts.solver.max_tokens` instead.
    """
    feedback: str = ""
    """A positive critique on which every answer is conditioned, as a model that was trained by FCP alone needs.
    Held-out masks then get FCP's prompt, and a benchmark's question follows `prompts.fcp.prefix`.
    """
    self_correction: bool = False
    """The model also reviews each of its answers, without the reference, and answers again. The results then give its
    [self-correction](guides/evaluation.md#self-correction). It takes about three times the tokens.
    """
    livecodebench: LiveCodeBenchConfig = LiveCodeBenchConfig()
    generate_only: Free[bool] = False
    """`alive eval` saves generated programs without running them, and so needs no sandbox. `alive judge`
    [scores them elsewhere](guides/code.md#judging-elsewhere).
    """
    base: Free[Annotated[str, Trait.MODEL]] = ""
    """A model for `alive eval` to compare with. It is the same as that command's `--base`."""

    @property
    def is_wanted(self) -> bool:
        return bool(self.benchmarks or self.heldout_documents)

    def temperature_for(self, samples: int) -> float:
        if self.temperature is not None:
            return self.temperature
        return 0.7 if samples > 1 else 0.0


class CheckpointConfig(Section):
    every: Whole = 50
    """Saves a checkpoint at this interval, in steps, and after the last step. If this and `minutes` are both 0, the run
    saves only when it is stopped early, as by a signal.
    """
    minutes: NonNegative = 0
    """Also saves a checkpoint when this many minutes have passed since the last one. 0 turns this off."""
    keep: Count = 2
    """How many of the newest checkpoints are kept. Older ones are deleted."""
    snapshot_every: Whole = 0
    """Also saves the weights without the optimizer in `snapshots/` at this interval, in steps. Snapshots are never
    deleted. 0 turns this off.
    """
    allow_fresh_optimizer: bool = False
    """If a checkpoint lacks optimizer state that the run needs, resumes with a fresh optimizer instead of stopping."""

    @property
    def enabled(self) -> bool:
        return bool(self.every or self.minutes)


class RunConfig(Section):
    dir: Free[Annotated[Name, Trait.FOLDER]] = "runs/alive"
    """The folder for the run's checkpoints and records. If it already holds a run, that run is resumed."""
    steps: Free[Count] = 2048
    """How many steps to train for. A run with `replay` that does not set this takes every recorded step."""
    tokens: Free[Whole] = 0
    """Also ends the run after the step in which it reaches this many generated tokens in all. 0 means no limit."""
    patience: Free[Whole] = 20
    """The run saves and [stops](guides/runs.md#when-a-run-gives-up) after this many steps in a row in which no task was
    usable. 0 means never.
    """
    function_seconds: Free[Positive] = 600
    """The longest that one call of a function of your own, such as a reward, a matcher, a task source or a judge, may
    take. After that the run saves and stops with an error.
    """
    seed: Whole = 0
    """The seed for the order of the documents and for sampling."""
    episodes_kept: Free[Whole] = 8
    """How many of each step's documents are written to `episodes/`, with their tasks, solutions and reviews."""
    record_samples: Free[bool] = False
    """Also writes each step's training samples to `samples/`, so that another run can `replay` them."""
    replay: Annotated[str, Trait.FOLDER] = ""
    """The folder of an earlier run whose `samples/` to train on. Such a run needs no corpus and no server."""
    branch_from: Annotated[str, Trait.FOLDER] = ""
    """A checkpoint of another run, or that run's folder for its newest one. This run then
    [goes on from its step](guides/runs.md#branches), optimizer state and place in the corpus, with its own settings.
    """
    profile_steps: Free[tuple[Count, ...]] = ()
    """The steps whose updates [torch's profiler](guides/runs.md#metrics) records, on every rank, into `profiles/`."""
    tensorboard: Free[bool] = True
    """Also writes the metrics to `tensorboard/`."""
    wandb: Free[str] = ""
    """A Weights & Biases project, or `entity/project`, that also gets the metrics. If unset, nothing is sent."""
    accept_changes: Free[bool] = False
    """Resumes a run even though the model, the corpus or a setting that affects learning has changed."""


class PlanConfig(Section):
    gpu: Gpu | None = None
    """The GPU that `alive plan` checks the run against: one of the [known names](scale/scaling.md#planning), such as
    `h100` or `NVIDIA H100 80GB HBM3`, or the size of its memory, such as `48GB`.
    """
    gpus_per_node: Annotated[int, Field(ge=1, le=72)] = 8
    """The number of GPUs on each node, for `alive plan`. A job takes this number from its cluster file instead."""
    host_memory_gb: Annotated[Positive, BeforeValidator(as_gigabytes)] | None = None
    """The host memory of each node, in GB or with a unit, such as `1TB`. `alive plan` checks the run against it. If
    unset, host memory is estimated but not checked.
    """
    exclusive: bool = False
    """Whether a job is charged all the GPUs of its nodes, also those that it does not use. A job takes this from
    `exclusive` under `sbatch` in its cluster file instead.
    """
    rank_by: Literal["hours", "gpu_hours"] = "hours"
    """Which layout `--gpus N` takes for the best: the fastest, or the one that costs the fewest GPU-hours."""
    chosen_for_gpus: Count | None = None
    """The N of the `--gpus N` that chose the layout. The commands set it, so that a run which resumes with the same
    number keeps its layout.
    """
    response_share: Share | None = None
    """The fraction of its `max_tokens` that each output is assumed to use in estimates. If unset, lengths come from
    [an `alive play` or a smoke test](scale/scaling.md#lengths), or else range from 5% to all of their limits.
    """
    teacher_tokens_per_second: Positive | None = None
    """How fast the teacher writes one reply, with `teacher.max_requests` in flight, for the estimate of the
    [time spent waiting](guides/teacher.md#cost). If unset, it is what a play or a smoke test measured, or else 50.
    """
    constructor_tokens_per_second: Positive | None = None
    """The same for an `external` constructor."""
    accepted_share: Annotated[float, Field(ge=0, lt=1)] | None = None
    """The fraction of generated tokens that are accepted guesses, with `rollout.speculative_tokens`. If unset, it is
    0, so that the guesses only cost time. A server's log reports how many it accepts.
    """
    sampled_tokens_per_second: Positive | None = None
    """The generation speed of all servers together, from which `alive plan` estimates time. To measure it, divide a
    run's `tokens/generated` by its `seconds/selfplay`.
    """
    trained_tokens_per_second: Positive | None = None
    """The training speed of the whole trainer, from which `alive plan` estimates time. To measure it, divide a run's
    `tokens/trained` by its `seconds/update`.
    """


class Config(Section):
    """Holds all the settings of a run."""

    model: ModelConfig = ModelConfig()
    data: DataConfig = DataConfig()
    selfplay: SelfPlayConfig = SelfPlayConfig()
    prompts: PromptsConfig = PromptsConfig()
    objective: ObjectiveConfig = ObjectiveConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    parallel: Free[ParallelConfig] = ParallelConfig()
    actor: ActorConfig = ActorConfig()
    lora: LoraConfig = LoraConfig()
    rollout: Free[RolloutConfig] = RolloutConfig()
    teacher: TeacherConfig = TeacherConfig()
    constructor: SecondModelConfig = SecondModelConfig()
    eval: EvalConfig = EvalConfig()
    checkpoint: Free[CheckpointConfig] = CheckpointConfig()
    run: RunConfig = RunConfig()
    plan: Free[PlanConfig] = PlanConfig()

    @property
    def generates(self) -> bool:
        """Returns whether the run generates anything, and so needs servers."""
        return not self.run.replay and (self.selfplay.solver == "policy" or self.eval.is_wanted)

    @property
    def reads_corpus(self) -> bool:
        """Returns whether self-play, or else the held-out masks, need documents."""
        if self.run.replay:
            return False
        is_given = bool(self.data.path or self.data.preset or self.data.sources)
        return self.selfplay.task == "span" or (is_given and bool(self.eval.heldout_documents))

    @property
    def holds_out(self) -> bool:
        return bool(self.eval.heldout_documents) and self.reads_corpus

    @property
    def always_weighs_importance(self) -> bool:
        """Returns whether samples get importance weights even if they do not lag."""
        return self.objective.importance_weights or self.rollout.quantization != "none"

    @property
    def teacher_template(self) -> str:
        return self.teacher.template or self.prompts.reviewer.template
