"""The `alive` command. Each subcommand imports what it needs, so that the light ones never load torch."""

import argparse
import errno
import json
import os
import sys
from collections.abc import Callable, Sequence

from megatron_alive import __version__
from megatron_alive.errors import RunError, UserError
from megatron_alive.launch.stop import Interrupted

Arguments = argparse.Namespace


def _train(arguments: Arguments) -> None:
    from megatron_alive.config.recipes import read_config
    from megatron_alive.loop import train_at

    train_at(None, *read_config(arguments.settings))


def _setup(_: Arguments) -> None:
    from megatron_alive.launch.site import visible_gpus
    from megatron_alive.rollout import cpu_kernels

    if not visible_gpus() and not cpu_kernels.has_own_kernels():
        cpu_kernels.ensure_library()


def _corpus(arguments: Arguments) -> None:
    from megatron_alive.config.recipes import read_config
    from megatron_alive.corpus.jsonl import JsonLines

    config, problems = read_config(arguments.settings)
    if problems := [problem for problem in problems if not problem.startswith("model.path is not set")]:
        raise UserError(*problems)
    for _, text in JsonLines(arguments.file, config.data.column):
        if text.strip():
            sys.stdout.buffer.write(json.dumps({"text": text}, ensure_ascii=False).encode() + b"\n")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="alive", description="ALIVE training on Megatron-Core and vLLM.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Callable[[Arguments], int | None], summary: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=summary, description=summary)
        subparser.set_defaults(run=run)
        return subparser

    def add_settings(subparser: argparse.ArgumentParser) -> None:
        summary = "YAML files or names of shipped recipes, such as quickstart; then settings, such as run.steps=10"
        subparser.add_argument("settings", nargs="*", metavar="RECIPE | key=value", help=summary)

    add_settings(command("train", _train, "Train on this machine. Run again, it resumes."))
    corpus = command("corpus", _corpus, "Print a corpus's documents as training reads them, before chunking.")
    corpus.add_argument("file", metavar="FILE")
    add_settings(corpus)
    command("setup", _setup, "Build vLLM's CPU kernels now, if this machine needs them.")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments, rest = parser.parse_known_args(argv)
    # argparse takes only the first run of positionals, but settings may follow a flag too.
    if rest and (not hasattr(arguments, "settings") or any(part.startswith("-") for part in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:
        arguments.settings += rest
    try:
        return arguments.run(arguments) or 0
    except UserError as error:
        print(*(f"error: {problem}" for problem in error.problems), sep="\n", file=sys.stderr)
        return 2
    except RunError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except Interrupted as interruption:
        return interruption.status
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `alive corpus FILE | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS):
            raise
        print(f"error: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
