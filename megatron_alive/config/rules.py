"""The rules between settings that need no file to check."""

from collections.abc import Iterator
from urllib.parse import urlsplit

import regex

from megatron_alive.config.schema import Config, PromptsConfig, RoleConfig
from megatron_alive.selfplay.templates import FIELDS, template_problems


def broken_rules(config: Config) -> Iterator[str]:
    if not config.model.path:
        yield "model.path is not set. Give a hub name or a folder, or a recipe: try `alive train quickstart`."
    if config.run.replay:
        return
    selfplay, updates = config.selfplay, config.objective.updates_per_step
    for key in ("tasks_per_document", "solutions_per_task"):
        if getattr(selfplay, key) == 1:
            yield f"selfplay.{key} is 1, but an advantage compares the members of a group. Use at least 2."
    if selfplay.documents_per_step % updates:
        yield (
            f"objective.updates_per_step is {updates}, which does not divide selfplay.documents_per_step "
            f"({selfplay.documents_per_step}): updates take equal shares of the documents."
        )
    if not selfplay.mask.strip():
        yield "selfplay.mask is only white space, so the solver could not see it."
    if not all(map(_is_server_address, config.rollout.urls)):
        yield "rollout.urls must be addresses like http://host:port, without a password or query: the key is ALIVE_KEY."
    if config.rollout.transport == "nccl" and config.rollout.shared_gpus:
        yield "rollout.transport is nccl, which cannot join two processes on one GPU (rollout.shared_gpus). Use files."
    yield from prompt_problems(config.prompts)


def prompt_problems(prompts: PromptsConfig) -> Iterator[str]:
    yield from template_problems("prompts.plain_format", prompts.plain_format, required=("prompt",), optional=())
    for name, (required, optional) in FIELDS.items():
        role = getattr(prompts, name)
        yield from template_problems(f"prompts.{name}.template", role.template, required, optional)
        if isinstance(role, RoleConfig):
            try:
                if regex.compile(role.pattern).groups != 1:
                    yield f"prompts.{name}.pattern is {role.pattern!r}, but it needs exactly one (group) to read."
            except regex.error as error:
                yield f"prompts.{name}.pattern is {role.pattern!r}, which is no regular expression: {error}."


def _is_server_address(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and not ("@" in url or parts.query)
    except ValueError:
        return False
