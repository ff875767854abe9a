"""What a run or an evaluation costs: GPU-hours as a range, disk, and an API's calls and tokens."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from megatron_alive.actor.messages import Recomputation
from megatron_alive.config.benchmarks import BENCHMARK_SIZES, names_heldout
from megatron_alive.config.schema import Config
from megatron_alive.config.variants import Staged, resolve, served_model
from megatron_alive.plan import fit, roofline
from megatron_alive.plan.disk import TEXT_BYTES, answer_bytes
from megatron_alive.plan.lengths import GUESSED_SHARE, End
from megatron_alive.plan.measured import Writer
from megatron_alive.plan.memory import fullest_stages, rank_memory
from megatron_alive.plan.recomputation import planned_recomputation
from megatron_alive.plan.run import PlannedRun, checked_run, planned_run
from megatron_alive.plan.shipped_models import planned_model
from megatron_alive.plan.workload import Workload

Range = tuple[float, float]
# A run is expected to take between these multiples of its modelled time. The model leaves more out than it overstates,
# and the one update that was timed on a GPU took 1.3 times as long.
FACTORS = {End.LOW: 0.7, End.MIDDLE: 1.0, End.HIGH: 2.0}
START_SECONDS = 300  # in which a job loads the weights, compiles kernels and starts its servers
SAVE_RATE = 2e9  # bytes a second


@dataclass(frozen=True)
class ApiUse:
    """In the middle of the range. Identical messages are paid for once, and invalid tasks have no reviews."""

    calls: int = 0
    prompt_tokens: int = 0
    output_tokens: int = 0

    def __add__(self, other: "ApiUse") -> "ApiUse":
        prompts, outputs = self.prompt_tokens + other.prompt_tokens, self.output_tokens + other.output_tokens
        return ApiUse(self.calls + other.calls, prompts, outputs)

    def describe(self) -> str:
        prompts, outputs = _tokens(self.prompt_tokens), _tokens(self.output_tokens)
        return f"up to {self.calls:,} calls, with about {prompts} prompt and {outputs} output tokens"


@dataclass(frozen=True)
class Price:
    """An estimate. The fields are the keys of `price` in `alive plan --json`."""

    gpus: int = 0  # that the job holds; 0 in a sum
    hours: Range = (0.0, 0.0)
    gpu_hours: Range = (0.0, 0.0)
    waiting_gpu_hours: Range = (0.0, 0.0)  # the part of `gpu_hours` that an API adds
    expected_hours: float = 0.0  # in the middle of the range
    expected_gpu_hours: float = 0.0
    disk_bytes: int = 0
    teacher: ApiUse = field(default_factory=ApiUse)
    constructor: ApiUse = field(default_factory=ApiUse)
    basis: tuple[str, ...] = ()  # sentences

    def describe_gpu_hours(self) -> str:
        middle = span((self.expected_gpu_hours,) * 2)
        waiting = f", of which {span(self.waiting_gpu_hours)} wait for an API" if self.waiting_gpu_hours[1] else ""
        return f"{span(self.gpu_hours)} GPU-hours ({middle} in the middle){waiting}"

    def describe(self) -> str:
        time = self.describe_gpu_hours()
        if self.gpus:
            time += f"; {span(self.hours)} hours on {self.gpus} GPU(s)"
        apis = {"the teacher": self.teacher, "the constructor": self.constructor}
        uses = [f"{name} gets {use.describe()}" for name, use in apis.items() if use.calls]
        return "; ".join([time, f"{size(self.disk_bytes)} of disk", *uses])


def run_price(config: Config, *, after_step: int = 0, last_step: int | None = None) -> Price:
    """Returns the price of a job that takes the steps after one and up to another."""
    if last_step is not None:
        config = config.model_copy(update={"run": config.run.model_copy(update={"steps": last_step})})
    run = checked_run(config)
    recomputed = planned_recomputation(run)
    stages = [rank_memory(run.trainer, stage, recomputed[stage]) for stage in fullest_stages(run.trainer)]
    usage = fit.usage_of(run, stages, max(stage.gpu for stage in stages))
    return planned_price(run, usage.offloaded, after_step=after_step)


def planned_price(run: PlannedRun, offloaded_bytes: int, *, after_step: int = 0) -> Price:
    """A colocated rank moves `offloaded_bytes` to the host and back in each step."""
    recomputed, workload = planned_recomputation(run), run.workloads[End.MIDDLE]
    seconds, waiting = {}, []
    for end, own in run.workloads.items():
        seconds[end], waited = run_seconds(
            replace(run, workload=own), recomputed, offloaded_bytes, FACTORS[end], after_step
        )
        waiting.append(waited)
    teacher, constructor = _api_use(workload, "teacher", after_step), _api_use(workload, "external", after_step)
    # A warm-up's first stage writes only the teacher's questions. The run's last stage has the rest.
    only_generates = resolve(run.config).batches == Staged("generate")
    disk_bytes = TEXT_BYTES * teacher.prompt_tokens if only_generates else run.disk.total
    basis = [
        *run.lengths.basis(run.models[0].path, _writers(workload, after_step), workload.phases.has_teacher),
        *_server_basis(run),
    ]
    for name, use in (("teacher", teacher), ("constructor", constructor)):
        if 0 < (most := getattr(run.config, name).max_total_tokens) < use.prompt_tokens + use.output_tokens:
            basis.append(f"{name}.max_total_tokens ({most:,}) would stop the run before its end.")
    price = _price(seconds, waiting, run.charged_gpus)
    return replace(price, disk_bytes=disk_bytes, teacher=teacher, constructor=constructor, basis=tuple(basis))


def evaluation_price(config: Config) -> Price:
    """Returns the price of `alive eval` for one model of the size of `model.path`."""
    if not names_heldout(config.eval):
        config = config.model_copy(update={"eval": config.eval.model_copy(update={"heldout_documents": 0})})
    config = config.model_copy(update={"teacher": config.teacher.model_copy(update={"stage": "live"})})
    models = (served_model(config.model.path, config.rollout),)
    run = planned_run(config, planned_model(config.model.path).architecture, models=models)
    seconds = {
        end: FACTORS[end] * (START_SECONDS + roofline.evaluation_seconds(replace(run, workload=own)))
        for end, own in run.workloads.items()
    }
    price = _price(seconds, [0.0], run.charged_gpus)
    return replace(price, disk_bytes=answer_bytes(run.workload), basis=tuple(_server_basis(run)))


def total_price(prices: Iterable[Price]) -> Price:
    """Returns the sum of several jobs. Their errors are alike, so the ends of their ranges add up."""
    prices = list(prices)

    def summed(ranges: Sequence[Range]) -> Range:
        return sum(low for low, _ in ranges), sum(high for _, high in ranges)

    return Price(
        hours=summed([price.hours for price in prices]),
        gpu_hours=summed([price.gpu_hours for price in prices]),
        waiting_gpu_hours=summed([price.waiting_gpu_hours for price in prices]),
        expected_hours=sum(price.expected_hours for price in prices),
        expected_gpu_hours=sum(price.expected_gpu_hours for price in prices),
        disk_bytes=sum(price.disk_bytes for price in prices),
        teacher=sum((price.teacher for price in prices), ApiUse()),
        constructor=sum((price.constructor for price in prices), ApiUse()),
        basis=tuple(dict.fromkeys(sentence for price in prices for sentence in price.basis)),
    )


def run_seconds(
    run: PlannedRun, recomputed: Sequence[Recomputation], offloaded_bytes: int, factor: float, after_step: int = 0
) -> tuple[float, float]:
    """Returns a job's length at this multiple of the model, and the part of it that waiting for an API adds.

    A measured rate takes the place of its part of the model. A save and an evaluation go on beside the next step's
    generation, which the last of each does not have.
    """
    workload, rates = run.workload, run.hardware
    if after_step >= workload.steps:
        return 0.0, 0.0
    steps, save = workload.steps - after_step, factor * run.disk.one_checkpoint / SAVE_RATE
    seconds = waiting = 0.0
    added_by_save = added_by_evaluation = 0.0  # on average over the steps
    for step, count in workload.steps_after(after_step):
        own = replace(run, workload=replace(workload, step=step))
        modelled = roofline.step_seconds(own, roofline.update_seconds(own, recomputed), offloaded_bytes)
        generation, update = factor * modelled.generation, factor * modelled.update
        if rate := rates.sampled_tokens_per_second:
            generation = step.tokens.sampled / rate
        if rate := rates.trained_tokens_per_second:
            update = step.tokens.trained / rate
        handing_over = factor * (modelled.publish + modelled.switch)
        work = roofline.work_seconds(own, _with_waiting(own, generation, handing_over), update)
        seconds += count * (work + handing_over)
        waiting += count * (work - roofline.work_seconds(own, generation, update))
        added_by_save += count / steps * max(0.0, save - (work - update))  # The trainer saves while it would wait.
        added_by_evaluation += count / steps * factor * roofline.added_by_evaluation(run, modelled.generation)

    evaluation = factor * roofline.evaluation_seconds(run)
    if rate := rates.sampled_tokens_per_second:
        tokens = sum(answers.outputs * answers.mean_tokens for answers in workload.evaluation)
        evaluation = added_by_evaluation = tokens / rate
    if evaluations := workload.evaluations(workload.steps, after_step):
        seconds += (evaluations - 1) * added_by_evaluation + evaluation
    if saves := _saves(run, steps, seconds):
        seconds += (saves - 1) * added_by_save + save
    return seconds + factor * START_SECONDS, waiting


def _with_waiting(run: PlannedRun, generation: float, handing_over: float) -> float:
    """Returns the time to play a step, of which the servers alone would take `generation`."""
    played, at_once = generation, roofline.steps_in_play(run)
    for calls in run.workload.step.calls:
        if not (calls.is_awaited and calls.count):
            continue
        if at_once > 1:  # The API is busy all the time, or else only the last reply holds a step up.
            busy = calls.count / calls.at_once * calls.seconds
            played = max(played + calls.seconds / at_once, busy - handing_over)
        else:  # A solution is sent as it ends, so the API works during about half of the generation.
            busy = math.ceil(calls.count / calls.at_once) * calls.seconds
            played += max(calls.seconds, busy - generation / 2)
    return played


def _saves(run: PlannedRun, steps: int, seconds: float) -> float:
    checkpoint = run.config.checkpoint
    if not run.workload.step.tokens.trained:
        return 0
    by_steps = math.ceil(steps / checkpoint.every) if checkpoint.every else 0
    by_time = seconds / 60 / checkpoint.minutes if checkpoint.minutes else 0
    return min(steps, max(checkpoint.enabled, by_steps, by_time))


def _price(seconds: dict[End, float], waiting: Sequence[float], gpus: int) -> Price:
    """Under a budget of tokens, shorter outputs make more steps, so either end may be the longer."""

    def in_hours(ends: Sequence[float], count: int) -> Range:
        return count * min(ends) / 3600, count * max(ends) / 3600

    ends, expected = list(seconds.values()), seconds[End.MIDDLE] / 3600
    return Price(gpus, in_hours(ends, 1), in_hours(ends, gpus), in_hours(waiting, gpus), expected, gpus * expected)


def _api_use(workload: Workload, api: Writer, after_step: int) -> ApiUse:
    use = ApiUse()
    for step, steps in workload.steps_after(after_step):
        for calls in step.calls:
            if calls.api == api:
                count = steps * calls.count
                use += ApiUse(count, count * calls.prompt_tokens, count * calls.output_tokens)
    return use


def _writers(workload: Workload, after_step: int) -> set[str]:
    steps = [step for step, _ in workload.steps_after(after_step)]
    return {role.role for step in steps for role in (step.solutions, *step.roles)} | {
        own.api for step in steps for own in step.calls
    }


def _server_basis(run: PlannedRun) -> Iterator[str]:
    config, workload, names = run.config, run.workload, resolve(run.config).benchmarks
    if run.speculative_tokens:
        stated = run.hardware.accepted_share is not None
        source = "by plan.accepted_share" if stated else "so speculating only costs time. Set plan.accepted_share"
        yield f"Of the generated tokens, {run.accepted_share:.0%} are taken to be accepted guesses, {source}."
    if names and workload.evaluation and not config.plan.response_share:
        yield f"A benchmark's answers are guessed, at {GUESSED_SHARE[End.LOW]:.0%} to all of eval.max_tokens."
    if not config.eval.limit and (own := [name for name in names if name not in BENCHMARK_SIZES]):
        yield f"The price leaves out {', '.join(own)}, whose size is known only with eval.limit."


def span(ends: Range) -> str:
    """Returns a range as text, in whole numbers or else to two digits."""
    return " to ".join(dict.fromkeys(f"{end:,.0f}" if end >= 10 else f"{round(end, 4):.2g}" for end in ends))


def size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 or not count else f"{count / 1e6:.1f} MB"


def _tokens(count: int) -> str:
    return f"{count / 1e6:,.0f}M" if count >= 1e7 else f"{count:,}"
