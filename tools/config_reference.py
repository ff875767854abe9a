"""Prints docs/configuration.md from the schema. A test fails when the two differ."""

import json
from collections.abc import Iterable
from itertools import groupby
from typing import Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from megatron_alive.config.recipes import SETTINGS, settings
from megatron_alive.launch.cluster import Cluster

INTRODUCTION = """\
# Configuration

<!-- Generated from megatron_alive/config/schema.py by `make docs`. -->

A command takes recipes, then `key=value` overrides; later ones win. A recipe is a YAML file, or the name of one in
`conf/`. With no recipe the defaults below apply, which are the paper's where it states one.

```yaml
# mine.yaml, for `alive train mine.yaml run.seed=1`
inherits: qwen3-4b            # a shipped name or a path from this file; a list takes several
data:
  path: corpus.jsonl          # paths in values start at the working directory
```

Everything is checked before a process starts, and every mistake is listed at once, with exit status 2. Values are
never interpolated: `${HOME}` stays text. A run's own `config.yaml` is a recipe too.

In a template, `{name}` is a field and `{{name}}` is the text `{name}`. Other braces need no escape. A template's own
words may spell control tokens such as `<|im_end|>`; the text in a field never does."""


def default(field: FieldInfo) -> str:
    value = field.default
    if value is None or value == "":
        return "unset"
    return "[below](#default-prompts)" if is_long(value) else f"`{json.dumps(value, ensure_ascii=False)}`"


def is_long(value: object) -> bool:
    return isinstance(value, str) and len(value) > 100


def meaning(field: FieldInfo) -> str:
    kinds = [field.annotation, *get_args(field.annotation)]
    choices = [choice for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]
    listed = f"One of {', '.join(f'`{choice}`' for choice in choices)}. " if choices else ""
    assert field.description
    return listed + field.description


def print_table(title: str, fields: Iterable[tuple[str, FieldInfo]]) -> None:
    print(f"\n## {title}\n\n| key | default | meaning |\n|---|---|---|")
    for key, field in fields:
        print(f"| `{key}` | {default(field)} | {meaning(field)} |")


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
