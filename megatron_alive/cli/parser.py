"""The `alive` command: its subcommands and their arguments."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from megatron_alive import __version__
from megatron_alive.base.exit_status import exit_status
from megatron_alive.cli import commands

SETTINGS_HELP = "YAML files or names of shipped recipes, such as quickstart; then settings, such as run.steps=10"


def _command(group: Any, run: Callable[[argparse.Namespace], int | None], summary: str) -> argparse.ArgumentParser:
    """Adds a subcommand that is named after its function: `to_hf` becomes to-hf, and `eval_` becomes eval."""
    name = run.__name__.rstrip("_").replace("_", "-")
    parser: argparse.ArgumentParser = group.add_parser(name, help=summary, description=summary)
    parser.set_defaults(run=run)
    return parser


def _add_conversions(group: Any) -> None:
    to_megatron = _command(group, commands.to_megatron, "Write a Megatron checkpoint that loads at any layout.")
    to_hf = _command(group, commands.to_hf, "Write a Hugging Face folder from a checkpoint, or a run's newest.")
    to_hf.add_argument("--dtype", choices=["float32", "bfloat16"], help="default: as stored")
    to_hf.add_argument("--like", metavar="HF", help="for another tool's checkpoint: its config and tokenizer")
    upcycle = _command(group, commands.upcycle, "Turn a dense model into an MoE with the same outputs.")
    upcycle.add_argument("--experts", type=int, default=8, help="default: 8")
    upcycle.add_argument("--active", type=int, default=2, help="experts for each token; default: 2")
    upcycle.add_argument("--seed", type=int, default=0, help="of the routers' weights")
    for parser, source in ((to_megatron, "HF"), (to_hf, "CHECKPOINT"), (upcycle, "HF")):
        parser.add_argument("source", metavar=source)
        parser.add_argument("out", metavar="OUT", type=Path)
        parser.add_argument("--overwrite", action="store_true", help="replace a model that is in OUT")
    verify = _command(group, commands.verify, "Name the tensors in which two models differ; exit with 1 if any do.")
    verify.add_argument("first", metavar="A")
    verify.add_argument("second", metavar="B")
    verify.add_argument("--tolerance", type=float, default=0.0, help="the largest difference that is none")


def _add_job_commands(group: Any) -> None:
    status = _command(group, commands.status, "Show a run's step, last score and time left, or a sweep's runs.")
    status.add_argument(
        "job", nargs="?", metavar="JOB", help="an id, or a run's or sweep's folder; default: the newest"
    )
    logs = _command(group, commands.logs, "Print a launched job's log.")
    logs.add_argument("-f", "--follow", action="store_true", help="until the job ends")
    cancel = _command(group, commands.cancel, "Stop a launched job.")
    for parser in (logs, cancel):
        parser.add_argument("job", nargs="?", metavar="JOB", help="its id or its run's folder; default: the newest")
    nemo_run = _command(group, commands.nemo_run, "Run a NeMo-Run script in the launcher's environment.")
    nemo_run.add_argument("script", metavar="SCRIPT")
    nemo_run.add_argument("rest", nargs=argparse.REMAINDER, metavar="ARGUMENT")


def _add_results_commands(group: Any) -> None:
    evaluate = _command(group, commands.eval_, "Score a model on benchmarks. Run again, it resumes.")
    evaluate.add_argument("model", metavar="MODEL", help="a hub name, a folder, a checkpoint, a run, or a server's URL")
    words = (
        "such as gsm8k, table1 for the paper's six, heldout for held-out masks, or a name for your own --data; "
        "then any recipes, and settings such as eval.samples=8"
    )
    evaluate.add_argument("settings", nargs="+", metavar="BENCHMARK", help=words)
    for flag, value, meaning in (
        ("--data", "FILE", "your own questions, a file in place of the hub's, or the corpus of heldout"),
        ("--question", "COLUMN", "a column, a dotted path, or a template of several; default: found by its name"),
        ("--answer", "COLUMN", "such as reward_model.ground_truth; default: found by its name"),
        ("--options", "COLUMN", "the list of a multiple-choice question's options"),
        ("--judge", "JUDGE", "exact, number, letter, formula or FILE:FUNCTION; default: chosen by the answers"),
        ("--prompt", "TEMPLATE", "a text with {question}; default: one that asks for the answer in a box"),
        ("--pattern", "REGEX", "its one group reads the answer from an output"),
    ):
        evaluate.add_argument(flag, action="append", default=[], metavar=f"[BENCHMARK=]{value}", help=meaning)
    evaluate.add_argument("--base", metavar="MODEL", help="also score this one, and give the paired differences")
    evaluate.add_argument("--out", metavar="FOLDER", help="default: under evaluations/")
    judge = _command(group, commands.judge, "Run the programs that `alive eval` saved, with no GPU or model.")
    judge.add_argument("folder", metavar="FOLDER", type=Path, help="the evaluation's --out")
    judge.add_argument("--data", metavar="FILE", default="", help="LiveCodeBench's file, if it has moved")
    report = _command(group, commands.report, "Write one HTML page of runs, finished or not.")
    report.add_argument("runs", nargs="+", metavar="RUN", type=Path)
    report.add_argument("-o", "--out", metavar="FILE", type=Path, help="default: report.html in the first run's folder")
    sweep = _command(group, commands.sweep, "Run a grid of runs, and gather their table. Run again, it resumes.")
    sweep.add_argument("file", metavar="FILE", help="a sweep's file, or a shipped one's name, such as cpu")
    words = "for every run, or as NAME:key=value for one row or backbone; run.dir moves the whole sweep"
    sweep.add_argument("settings", nargs="*", metavar="RECIPE | key=value", help=words)
    for flag, meaning in (
        ("--rows", "only these, and what they start from; `all,default` adds the default recipe to a table"),
        ("--backbones", "only these"),
        ("--seeds", "in place of the file's"),
    ):
        sweep.add_argument(flag, default="", metavar="A,B", help=meaning)
    sweep.add_argument("--gpus", type=int, metavar="N", help="choose each run's layout, on at most N GPUs")
    sweep.add_argument("--jobs", type=int, metavar="N", help="the most runs at once; default: the file's")
    sweep.add_argument("--gather", action="store_true", help="start nothing, and only write the table and plots")
    for parser, dry in ((evaluate, "with --cluster, print the batch script"), (sweep, "check and list the runs")):
        parser.add_argument("--cluster", metavar="FILE", help="submit through NeMo-Run")
        parser.add_argument("--dry-run", action="store_true", help=f"{dry}, and start nothing")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="alive", description="ALIVE training on Megatron-Core and vLLM.")
    parser.add_argument("--version", action="version", version=__version__)
    group = parser.add_subparsers(required=True, metavar="COMMAND")

    train = _command(group, commands.train, "Train on this machine. Run again, it resumes.")
    play = _command(group, commands.play, "Play a few documents with a server alone, and print what each role wrote.")
    play.add_argument("--documents", type=int, default=2, metavar="N", help="default: 2")
    play.add_argument("--out", type=Path, metavar="FILE", help="also write the episodes, as JSON Lines")
    play.add_argument("--report", type=Path, metavar="FILE", help="also write them as an HTML page")
    plan = _command(group, commands.plan, "Check a run and estimate what it needs, from the model's config.json.")
    plan.add_argument("--gpu", help="check that it fits this GPU: its name, such as h100, or its memory, such as 48GB")
    plan.add_argument("--gpus", type=int, metavar="N", help="find the layouts that fit N such GPUs, the best first")
    plan.add_argument("--rank-by", choices=["hours", "gpu_hours"], help="what makes a layout the best; default: hours")
    plan.add_argument("--out", type=Path, metavar="FILE", help="write the settings with the best layout, as a recipe")
    plan.add_argument("--gpus-per-node", metavar="N", help="default: 8")
    plan.add_argument("--host-memory", metavar="GB", help="of each node, such as 512 or 1TB; default: not checked")
    plan.add_argument("--trace", action="store_true", help="run one rank's update on shapes alone; needs no GPU")
    plan.add_argument("--json", action="store_true", help="print JSON, with sizes in bytes")
    recipes = _command(group, commands.recipes, "List the shipped recipes and sweeps, or print what settings come to.")
    corpus = _command(group, commands.corpus, "Print a corpus's documents as training reads them, before chunking.")
    corpus.add_argument("file", metavar="FILE", help="a file, folder, glob or hub dataset; or a recipe, for its corpus")
    corpus.add_argument("--stats", action="store_true", help="print chunks, epochs, and files left out or unreadable")
    warmup = _command(group, commands.warmup, "Run one stage of the critique warm-up.")
    warmup.add_argument("stage", choices=["generate", "review", "train"])
    convert = group.add_parser("convert", help="Convert, compare and upcycle models.")
    _add_conversions(convert.add_subparsers(required=True, metavar="ACTION"))
    serve = _command(group, commands.serve, "Run a vLLM server for rollout.urls.")
    serve.add_argument("--host", default="127.0.0.1", help="default: 127.0.0.1")
    serve.add_argument("--port", type=int, default=8000, help="default: 8000")
    prepare = _command(group, commands.prepare, "Fetch the model and check the corpus, so that a job can run offline.")
    launch = _command(group, commands.launch, "Submit a run through NeMo-Run.")
    launch.add_argument("--cluster", required=True, metavar="FILE", help="a cluster file, or `local`")
    launch.add_argument(
        "--dry-run", action="store_true", help="print the batch script and the price, and submit nothing"
    )
    launch.add_argument("--gpus", type=int, metavar="N", help="choose the best layout on at most N GPUs")
    launch.add_argument(
        "--smoke", action="store_true", help="test the cluster and the run in a short job, and give a verdict"
    )
    for subparser in (train, play, plan, recipes, corpus, warmup, serve, prepare, launch):
        subparser.add_argument("settings", nargs="*", metavar="RECIPE | key=value", help=SETTINGS_HELP)
    _add_results_commands(group)
    _add_job_commands(group)
    _command(group, commands.setup, "Build vLLM's CPU kernels now, if this machine needs them.")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    parser.set_defaults(owns_process=argv is None)  # A program that passes arguments goes on afterwards.
    arguments, rest = parser.parse_known_args(argv)
    # argparse takes only the first run of positionals, but settings may follow a flag too.
    if rest and (not hasattr(arguments, "settings") or any(part.startswith("-") for part in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:
        arguments.settings += rest
    only_prints = arguments.run in (commands.plan, commands.recipes, commands.corpus, commands.status, commands.logs)
    return exit_status(lambda: arguments.run(arguments), only_prints)
