"""What each subcommand does. Each imports what it needs, so that the light ones never load torch."""

import json
import os
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

from megatron_alive.base.errors import UserError, collecting
from megatron_alive.base.terminal import escape_in_json, printable, say, warn
from megatron_alive.config.keys import SETTINGS
from megatron_alive.config.recipes import (
    load_config,
    overrides_in,
    read_and_warn,
    read_config,
    shipped_recipes,
    warn_of_unused,
)

MAX_PLAYED_DOCUMENTS = 1000


def train(arguments: Namespace) -> None:
    from megatron_alive.driver.inputs import do_without_torch
    from megatron_alive.standalone import stages

    config, problems = read_and_warn(arguments.settings)
    if arguments.owns_process:
        do_without_torch(config)
    stages.train(config, known_problems=problems)


def play(arguments: Namespace) -> None:
    from megatron_alive.base.json_files import encode_lines
    from megatron_alive.selfplay.transcript import rate_lines
    from megatron_alive.standalone.play import check_episodes_path, play

    config, problems = read_and_warn(arguments.settings, needs_model=False)  # A running server names its own.
    if not 1 <= arguments.documents <= MAX_PLAYED_DOCUMENTS:
        problems.append(f"--documents is {arguments.documents}, but must be from 1 to {MAX_PLAYED_DOCUMENTS:,}.")
    for file in filter(None, (arguments.out, arguments.report)):
        if file.is_dir() or not os.access(file.parent, os.W_OK):
            problems.append(f"Cannot write {file}. Name a file in a folder that exists.")
    if arguments.out:
        with collecting(problems):
            check_episodes_path(arguments.out)
    if arguments.report:
        from megatron_alive.report import page  # This imports matplotlib.

        with collecting(problems):
            page.check_page_path(arguments.report)
    played = play(config, max(1, arguments.documents), problems)
    if arguments.out:
        arguments.out.write_bytes(encode_lines(played.episodes))
    if arguments.report:
        page.write_episodes_page(arguments.report, "alive play", played.episodes, played.metrics, played.warnings)
    say("\n".join(rate_lines(played.metrics)))
    for warning in played.warnings:
        warn(warning)


def plan(arguments: Namespace) -> None:
    from megatron_alive.config.written import check_recipe_path, write_recipe
    from megatron_alive.plan.search import search_layouts
    from megatron_alive.plan.text import plan_report
    from megatron_alive.records.folder import RunFolder
    from megatron_alive.records.saved_config import as_it_began

    flags = {"gpu": arguments.gpu, "gpus_per_node": arguments.gpus_per_node, "host_memory_gb": arguments.host_memory}
    flags["rank_by"] = arguments.rank_by
    settings = arguments.settings + [f"plan.{key}={json.dumps(value)}" for key, value in flags.items() if value]
    config, problems = read_and_warn(settings)
    if arguments.gpus is None and (arguments.out or arguments.rank_by):
        problems.append("--out and --rank-by are for the search of layouts. Add --gpus with the number of GPUs.")
    if arguments.out:
        with collecting(problems):
            check_recipe_path(arguments.out)
    begun, search = as_it_began(config, RunFolder(config.run.dir)), None
    if arguments.gpus is not None:
        search = search_layouts(begun, problems, arguments.gpus, overrides_in(settings))
    report = plan_report(begun, problems, search, arguments.trace, arguments.json)
    if arguments.out and search:
        if not search.layouts:
            raise UserError("\n".join([f"No layout fits, so {arguments.out} was not written.", *search.would_fit]))
        write_recipe(arguments.out, config, overrides_in(search.layouts[0].settings))
        if not arguments.json:
            report += f"\nWrote {arguments.out}: these settings, with the first layout."
    say(report)


def recipes(arguments: Namespace) -> None:
    from megatron_alive.config.written import resolved_yaml, shipped_listing

    if arguments.settings:
        say(resolved_yaml(load_config(*arguments.settings, needs_model=False)).removesuffix("\n"))
    else:
        say(shipped_listing())


def corpus(arguments: Namespace) -> None:
    from megatron_alive.corpus import describe

    first = arguments.file
    is_setting = first.partition("=")[0] in SETTINGS or first.lower().endswith((".yaml", ".yml"))
    if is_setting or (first in shipped_recipes() and not os.path.lexists(first)):
        settings = [first, *arguments.settings]
    else:
        settings = [*arguments.settings, f"data.path={first}", "data.sources=[]"]
    config = load_config(*settings, needs_model=False, warns=False)
    data, selfplay, run = config.data, config.selfplay, config.run
    if arguments.stats:
        sizes = {"seed": run.seed, "steps": run.steps, "records_per_step": selfplay.records_per_step}
        questions = {}
        if config.eval.benchmarks or config.eval.scored_later:
            from megatron_alive.driver.decontamination import questions_to_keep_out

            questions = questions_to_keep_out(config)
        stats = describe.stats(data, selfplay.cuts_documents, config.model.path, questions=questions, **sizes)
        lines = map(printable, stats)
    else:
        lines = map(escape_in_json, describe.documents(data, selfplay.cuts_documents))
    for line in lines:
        sys.stdout.buffer.write(line.encode(errors="backslashreplace") + b"\n")


def warmup(arguments: Namespace) -> None:
    from megatron_alive.standalone.stages import review

    arguments.settings.append(f"teacher.stage={'generate' if arguments.stage == 'generate' else 'train'}")
    if arguments.stage == "review":
        review(load_config(*arguments.settings))
    else:
        train(arguments)


def eval_(arguments: Namespace) -> int:
    from megatron_alive.cli.eval_arguments import eval_settings

    custom = {key: getattr(arguments, key) for key in ("question", "answer", "options", "judge", "prompt", "pattern")}
    settings = eval_settings(arguments.model, arguments.settings, arguments.data, arguments.base, arguments.out, custom)
    config, problems = read_config(settings, needs_model=False)  # MODEL has set it, or is a server that names its own.
    if not problems:  # The other causes are a training run's.
        warn_of_unused(config, [word for word in arguments.settings if word.startswith("eval.top_p=")])
    typed = overrides_in(arguments.settings)
    if arguments.cluster:
        from megatron_alive.launch.submit import launch

        return launch("evaluation", config, problems, arguments.cluster, arguments.dry_run, typed=typed)
    if arguments.dry_run:
        raise UserError("--dry-run prints a batch script, so it needs --cluster.")
    from megatron_alive.launch.cluster import Cluster
    from megatron_alive.launch.layouts import with_evaluation_layout
    from megatron_alive.standalone.evaluate import evaluate

    evaluate(with_evaluation_layout(config, Cluster(executor="local"), typed=typed), problems)
    return 0


def judge(arguments: Namespace) -> None:
    from megatron_alive.standalone.evaluate import judge

    judge(arguments.folder, arguments.data)


def report(arguments: Namespace) -> None:
    from megatron_alive.report.page import report

    report(arguments.runs, arguments.out)


def sweep(arguments: Namespace) -> int:
    from megatron_alive.sweep.grid import Choice
    from megatron_alive.sweep.runner import sweep

    return sweep(
        arguments.file,
        arguments.settings,
        Choice(arguments.rows, arguments.backbones, arguments.seeds),
        arguments.cluster,
        arguments.jobs,
        arguments.gpus,
        arguments.dry_run,
        arguments.gather,
    )


def setup(_: Namespace) -> None:
    from megatron_alive.process.machine import visible_gpus
    from megatron_alive.rollout import cpu_kernels

    if not visible_gpus() and not cpu_kernels.has_own_kernels():
        cpu_kernels.install_system_packages()
        cpu_kernels.ensure_library()


def serve(arguments: Namespace) -> None:
    from megatron_alive.standalone.serve import serve

    serve(load_config(*arguments.settings, warns=False), arguments.host, arguments.port)


def _weights(name: str) -> str:
    """Returns the newest weights of a run's folder, and any other name as it is."""
    from megatron_alive.records.folder import named_weights

    folder = Path(name).expanduser()
    return str(named_weights(folder, prefer_export=False)) if folder.is_dir() else name


def _check_out(arguments: Namespace) -> None:
    """Refuses an OUT that a run needs: any run's own weights, or the base of the LoRA run that is converted."""
    from megatron_alive.checkpoint.convert import check_spares_base
    from megatron_alive.evaluation.exposure import run_around
    from megatron_alive.records.folder import run_that_wrote
    from megatron_alive.records.saved_config import read_saved_settings

    out = arguments.out.expanduser().resolve()
    if out.is_dir() and any(out.iterdir()) and run_that_wrote(out):
        raise UserError(f"{out} is a run's own, so not even --overwrite replaces it. Choose another folder.")
    if run := run_around(arguments.source):  # Its export is whole, and does not name the base.
        saved = read_saved_settings(run)
        if saved.get("lora.rank"):
            check_spares_base(out, Path(saved["model.path"]).expanduser(), run.path)


def to_megatron(arguments: Namespace) -> None:
    from megatron_alive.checkpoint import convert

    _check_out(arguments)
    convert.to_megatron(_weights(arguments.source), arguments.out, arguments.overwrite)
    say(f"Wrote {arguments.out}.")


def to_hf(arguments: Namespace) -> None:
    from megatron_alive.checkpoint import convert

    _check_out(arguments)
    if arguments.like:
        source = Path(arguments.source)
        convert.foreign_to_hf(source, arguments.like, arguments.out, arguments.overwrite, arguments.dtype)
    else:
        convert.to_hf(_weights(arguments.source), arguments.out, arguments.overwrite, arguments.dtype)
    say(f"Wrote {arguments.out}.")


def upcycle(arguments: Namespace) -> None:
    from megatron_alive.checkpoint.upcycle import upcycle

    _check_out(arguments)
    source = _weights(arguments.source)
    upcycle(source, arguments.out, arguments.overwrite, arguments.experts, arguments.active, arguments.seed)
    say(f"Wrote {arguments.out}.")


def verify(arguments: Namespace) -> int:
    from megatron_alive.checkpoint.convert import differences

    found = list(differences(_weights(arguments.first), _weights(arguments.second), arguments.tolerance))
    if not found:
        say("The models are the same.")
        return 0
    say("\n".join([*found, f"{len(found)} difference(s)."]))
    return 1


def prepare(arguments: Namespace) -> None:
    from megatron_alive.corpus.decontamination import CLOSE_LOOK, left_out_in_words
    from megatron_alive.driver.preflight import preflight

    inputs = preflight(*read_and_warn(arguments.settings))
    corpus = "the run reads no corpus"
    if inputs.corpus:
        corpus = f"the corpus has {sum(index.summary.documents for index in inputs.corpus.indexes):,} documents"
    if inputs.corpus and (decontamination := inputs.corpus.decontamination):
        decontamination.look(CLOSE_LOOK)
        say(left_out_in_words(decontamination.record()))
    say(f"The model is in {inputs.policy.folder}, and {corpus}. A job can now run offline.")


def launch(arguments: Namespace) -> int:
    from megatron_alive.launch.submit import launch

    config, problems = read_and_warn(arguments.settings)
    return launch(
        "smoke test" if arguments.smoke else "training",
        config,
        problems,
        arguments.cluster,
        arguments.dry_run,
        arguments.gpus,
        overrides_in(arguments.settings),
    )


def nemo_run(arguments: Namespace) -> int:
    from megatron_alive.launch.launcher import ensure_launcher, launcher_environment

    if not os.access(arguments.script, os.R_OK):
        raise UserError(f"There is no script {arguments.script!r}.")
    with launcher_environment() as environment:
        return subprocess.call([ensure_launcher(), arguments.script, *arguments.rest], env=environment)


def status(arguments: Namespace) -> None:
    from megatron_alive.launch.status import status

    say(status(arguments.job))


def logs(arguments: Namespace) -> None:
    from megatron_alive.launch.jobs import find_job

    job = find_job(arguments.job)
    if arguments.follow:
        job.follow()
    else:
        say(job.log() or f"Job {job.id} has written nothing yet. Slurm's own output goes to {job.folder}.")


def cancel(arguments: Namespace) -> None:
    from megatron_alive.launch.jobs import find_job
    from megatron_alive.launch.status import job_status

    job = find_job(arguments.job)
    job.cancel()
    say(job_status(job))
