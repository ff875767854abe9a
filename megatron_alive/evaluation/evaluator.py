"""Has a model answer an evaluation set. Every answer goes to a file as it comes, and is not asked for again."""

from collections import defaultdict
from pathlib import Path

from tqdm import tqdm

from megatron_alive.base.atomic import write_atomically
from megatron_alive.base.json_files import encode_lines, read_lines
from megatron_alive.base.stop import Stop
from megatron_alive.base.tasks import gather_all, off_the_loop, run_with_checks
from megatron_alive.evaluation.eval_set import Correcting, EvalSet, Question
from megatron_alive.evaluation.results import Answer
from megatron_alive.objective.samples import Ids
from megatron_alive.rollout.client import CompletionsClient, requests_per_server
from megatron_alive.rollout.request import Affinity, Completion, Request
from megatron_alive.rollout.servers import ServerPool
from megatron_alive.selfplay.sampler import request_seed
from megatron_alive.text.thinking import Written
from megatron_alive.text.tokenizer import Tokenizer


class Evaluator:
    def __init__(self, max_requests: int, tokenizer: Tokenizer, servers: ServerPool, stop: Stop) -> None:
        self._max_requests = max_requests
        self._tokenizer = tokenizer
        self._servers = servers
        self._stop = stop
        self._affinities: dict[tuple[str, int], Affinity] = defaultdict(Affinity)  # A question's samples share one.

    async def answer_all(self, eval_set: EvalSet, file: Path) -> list[Answer]:
        """Returns the answers in the order of the questions, and leaves the file so. It may raise ServersLost."""
        file.parent.mkdir(parents=True, exist_ok=True)
        answers = read_lines(file)
        write_atomically(file, encode_lines(answers))  # This drops a line that a kill cut short.
        await run_with_checks(self._answer_the_rest(eval_set, answers, file), self._stop.check)
        answers.sort(key=lambda answer: (answer["id"], answer["sample"]))
        write_atomically(file, encode_lines(answers))
        return answers

    async def _answer_the_rest(self, eval_set: EvalSet, answers: list[Answer], file: Path) -> None:
        samples = range(eval_set.samples)
        servers = len(self._servers.urls)
        done = {(answer["id"], answer["sample"]) for answer in answers}
        total = len(eval_set.questions) * len(samples)
        # All the workers draw from this one generator.
        waiting = (
            (question, prompt, sample)
            for question, prompt in zip(eval_set.questions, eval_set.prompts, strict=True)
            for sample in samples
            if (question.id, sample) not in done
        )
        at_once = requests_per_server(self._max_requests, servers)
        async with self._servers.client(CompletionsClient, at_once) as client:
            context = await client.context()
            with (
                file.open("ab", buffering=0) as lines,
                tqdm(desc=eval_set.name, initial=len(done), total=total, leave=False, disable=None) as bar,
            ):

                async def work() -> None:
                    for question, prompt, sample in waiting:
                        answer = await self._answer(client, context, eval_set, question, prompt, sample)
                        answers.append(answer)
                        lines.write(encode_lines([answer]))
                        bar.update()

                await gather_all(work() for _ in range(min(total, at_once * servers)))

    async def _answer(
        self, client: CompletionsClient, context: int, eval_set: EvalSet, question: Question, prompt: Ids, sample: int
    ) -> Answer:
        """Generates and judges one answer, and any second attempt at it."""

        async def ask(prompt: Ids, max_tokens: int, stop: tuple[str, ...], *purpose: str) -> Completion | None:
            """Returns None if the prompt leaves no room in the context. One that leaves little is cut off early."""
            room = min(max_tokens, context - len(prompt))
            if room <= 0:
                return None
            request = Request(
                prompt_ids=prompt,
                max_tokens=room,
                temperature=eval_set.temperature,
                top_p=eval_set.top_p,
                seed=request_seed(eval_set.name, question.id, sample, *purpose),
                stop_ids=self._tokenizer.stop_ids,
                stop_texts=stop,
                affinity=self._affinities[eval_set.name, question.id],
            )
            return (await client.generate(request)).stopped_at(stop, self._tokenizer.decode)

        async def second_attempt(correcting: Correcting, first: Completion) -> Answer | None:
            solution = eval_set.decode(first.ids.tolist()).without_thinking.strip()
            prompt = await off_the_loop(correcting.review_prompt, question, solution)
            review = await ask(prompt, correcting.review_tokens, correcting.review_stop, "review")
            if review is None:
                return None
            critique = correcting.decode_review(review.ids.tolist()).without_thinking.strip()
            prompt = await off_the_loop(correcting.second_prompt, question, solution, critique)
            second = await ask(prompt, eval_set.max_tokens, eval_set.stop, "second")
            return None if second is None else {"critique": critique, **await _judged(eval_set, question, second)}

        first = await ask(prompt, eval_set.max_tokens, eval_set.stop)
        answer = {
            "id": question.id,
            "sample": sample,
            "group": question.group,
            "question": question.text,
            "references": question.references,
            **await _judged(eval_set, question, first),
        }
        if eval_set.correcting:
            answer["second"] = None if first is None else await second_attempt(eval_set.correcting, first)
        return answer


async def _judged(eval_set: EvalSet, question: Question, completion: Completion | None) -> Answer:
    """Returns what an answer's line says of its output. A prompt that was too long to get one is a miss."""
    written, cut_off, tokens = Written("", ""), False, 0
    if completion is not None:
        written, cut_off, tokens = eval_set.decode(completion.ids.tolist()), completion.cut_off, len(completion.ids)
    answer = eval_set.readers.get(question.id, eval_set.read)(written.without_thinking, cut_off)
    correct: bool | None = False
    if answer is not None:
        correct = None if question.tests else await eval_set.judge(answer, question)
    return {
        "output": written.text,
        "answer": answer,
        "correct": correct,
        "cut_off": cut_off,
        "too_long": completion is None,
        "tokens": tokens,
    }
