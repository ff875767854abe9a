"""Prints docs/configuration.md from the schema. A test fails when the two differ."""

import json
from collections.abc import Iterable
from itertools import groupby
from typing import Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from megatron_alive.config.keys import SETTINGS, settings
from megatron_alive.launch.cluster import Cluster

INTRODUCTION = """\
# Configuration

<!-- Generated from megatron_alive/config/schema.py by `make docs`. -->

A command takes one or more recipes, followed by `key=value` overrides. Where they set the same key, the later one wins.
A recipe is a YAML file of settings, given by its path or by the name of a shipped one in `conf/`. A setting that you do
not give has the default listed below, which is the paper's value wherever the paper states one. The paper's symbols
are given in brackets, and [The method](method.md) explains the three roles: constructor, solver and reviewer.

```yaml
# mine.yaml, for `alive train mine.yaml run.seed=1`
inherits: qwen3-4b            # a shipped recipe, a path relative to this file, or a list of these
data:
  path: corpus.jsonl          # paths in settings are relative to the working directory
```

All settings are checked before any process starts. If some are wrong, the command lists every mistake and exits with
status 2. Values are never interpolated, so `${HOME}` stays as it is written. The `config.yaml` that a run saves can
itself be used as a recipe. A setting that you give, and that has no effect beside the others, gets a warning.

| folder | its recipes |
|---|---|
| `conf/` | `quickstart` and `equations`, which run on a CPU |
| `conf/models/` | a model each, on its usual hardware |
| `conf/hardware/` | a model on other hardware, or with another schedule |
| `conf/experiments/` | baselines and ablations, to be named after a model's recipe |
| `conf/parts/` | what several recipes inherit, such as `gpu` and `base-prompts` |

In a template, `{name}` is a field that gets filled in, and `{{name}}` gives the literal text `{name}`. Other braces
need no escaping. A control token such as `<|im_end|>` works as one when you write it in the template itself. In the
text that fills a field, it is tokenised as ordinary text."""

# A default that is longer than this is a prompt, and is printed below the tables.
LONGEST_DEFAULT_IN_TABLE = 100


def default_cell(field: FieldInfo) -> str:
    value = field.default
    if value is None or value == "":
        return "unset"
    if is_long(value):
        return "[below](#default-prompts)"
    return f"`{json.dumps(value, ensure_ascii=False)}`"


def is_long(value: object) -> bool:
    return isinstance(value, str) and len(value) > LONGEST_DEFAULT_IN_TABLE


def meaning_cell(field: FieldInfo) -> str:
    """Returns a setting's description, after the list of its choices if it has any."""
    kinds = [field.annotation, *get_args(field.annotation)]
    choices = [choice for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]
    if bool in kinds and choices:
        choices = ["false", "true", *choices]
    listed = f"One of {', '.join(f'`{choice}`' for choice in choices)}. " if choices else ""
    assert field.description
    on_one_line = field.description.strip().replace("\n", " ")
    return listed + on_one_line


def print_table(title: str, fields: Iterable[tuple[str, FieldInfo]]) -> None:
    print(f"\n## {title}\n\n| key | default | meaning |\n|---|---|---|")
    for key, field in fields:
        print(f"| `{key}` | {default_cell(field)} | {meaning_cell(field)} |")


def main() -> None:
    print(INTRODUCTION)
    for section, fields in groupby(SETTINGS.items(), key=lambda setting: setting[0].split(".")[0]):
        print_table(section, fields)
    print_table("The cluster file", settings(Cluster))
    print("\n## Default prompts")
    for key, field in SETTINGS.items():
        if is_long(field.default):
            print(f"\n`{key}`\n\n```text\n{field.default}\n```")


if __name__ == "__main__":
    main()
