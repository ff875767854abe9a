"""Finds secrets in settings. Settings are stored, logged and shared, so one that holds a secret is refused."""

import os
import re
from collections.abc import Iterator, Mapping
from itertools import pairwise

from megatron_alive.base.errors import UserError
from megatron_alive.base.key import KEY_VARIABLE
from megatron_alive.config.keys import keys_with
from megatron_alive.config.traits import Trait

NOT_SHOWN = "not shown, since it may hold a key"
ADDRESSES = keys_with(Trait.ADDRESS)
KEY_VARIABLES = keys_with(Trait.KEY_VARIABLE)
PASSED_ON = keys_with(Trait.PASSED_ON)
# Where a value is malformed, a secret in it cannot be told from the rest, so messages do not repeat these values.
SECRET_KEYS = ADDRESSES + KEY_VARIABLES + PASSED_ON

# A name is a secret's if it has one of the first words anywhere, or ends with one of the second.
SECRET_WORDS = {"secret", "secrets", "password", "passwd", "passphrase", "credential", "credentials", "authorization"}
SECRET_ENDING = re.compile(r"(api|access|auth)?(keys?|token)|auth|bearer|cookies?|jwt|pass|pwd|sig|signature|headers")
# Before such an ending, these words make a harmless name, as in `eos_token` or `prompt_cache_key`.
HARMLESS_BEFORE = {"bos", "eos", "pad", "unk", "mask", "start", "stop", "end", "per", "max", "cache", "allowed"}
# vLLM also takes any unambiguous beginning of a flag.
ABBREVIATED_FLAG = re.compile(r"--(api[-_]ke?|hf[-_]t(o|ok|oke)?)")

WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
NAME_WITH_VALUE = re.compile(r"""(?<![\w-])([\w-]++)["']?\s*+[=:]\s*+(?!(?i:true|false|null)\b)(?=\S)""")
# A user alone may be a token. A password may hold a slash, which a port's digits tell from a path.
URL_WITH_LOGIN = re.compile(r"://(?:[^\s/@]++|[^\s/:@]*+:(?!\d+/)(?:(?!://)[^\s@])++)@")
URL_QUERY = re.compile(r"://[^\s?]*+(\S*)")
# How the keys of OpenAI and its imitators, Hugging Face, GitHub, Groq, xAI, NVIDIA and Google begin.
KEY_SHAPE = re.compile(
    r"(?<![A-Za-z0-9])(?:(?:sk-|xai-|nvapi-)[\w-]{0,200}?[A-Za-z0-9]{20}|(?:hf|gh[pousr]|gsk)_[A-Za-z0-9]{30}"
    r"|AIza[\w-]{35}|Bearer [\w.~+/-]{20})"
)
VARIABLE_NAME = re.compile(r"[A-Z_][A-Z0-9_]*")
SECRET_VARIABLE = re.compile(rf"{KEY_VARIABLE}|\w*(API_KEY|ACCESS_KEY|_TOKEN|_SECRET|PASSWORD)")
# An address whose login is a variable's, or is a user of SSH.
NOT_WRITTEN_OUT = re.compile(r"://[^\s/@]*[$`][^\s@]*@|ssh://[\w.-]+@")
# A name that is given a variable, a command's output, a path, a switch or a placeholder.
HARMLESS_ASSIGNMENT = re.compile(r"""[\w-]++[= ]["']?(?:[$`/~]|\./|(?i:0|1|empty|none)\b(?![.\w-]))""")
SHORTEST_KEY = 16  # A shorter value of a variable, such as `none`, may be in a setting by chance.


def refuse_secrets(values: Mapping[str, object]) -> None:
    """Raises if any of these settings, by dotted key, holds a secret. The message repeats no value."""
    variables = [str(values[key]) for key in KEY_VARIABLES if key in values]
    keys = _keys_in_environment(*variables)
    problems = []
    for key, value in values.items():
        if found := _secret_in_texts(key, keys):
            problems.append(f"A setting's name holds {found}. Write each setting as key=value.")
        elif found := _secret_in_setting(key, value, keys):
            problems.append(f"{key} holds {found}, but settings are stored and shown. {_advice(key)}")
    if problems:
        raise UserError(*problems)


def holds_secret(key: str, value: object) -> bool:
    """Tells whether a setting's value must not be shown. A run that an earlier release began may have stored one."""
    return bool(_secret_in_setting(key, value, _keys_in_environment()))


def secret_in(value: object) -> str | None:
    """Describes the secret in a value that any program might read, such as `--token=abc`, if there is one."""
    return _secret_in_texts(value, _keys_in_environment()) or _named_secret(value)


def secret_in_shell(line: str) -> str | None:
    """Describes a secret that a line of shell spells out. What it takes from a variable or a command is not saved."""
    written = NOT_WRITTEN_OUT.sub("", line)
    return _secret_in_texts(written, _keys_in_environment()) or _named_secret(HARMLESS_ASSIGNMENT.sub("", written))


def _advice(key: str) -> str:
    section = key.partition(".")[0]
    if key in ("rollout.urls", "constructor.urls"):
        return f"Give addresses like http://host:port, without a password or query: the key is {KEY_VARIABLE}."
    if key == "rollout.arguments":
        return f"Leave it out. The servers take their key from {KEY_VARIABLE}, and the hub's from HF_TOKEN."
    if key in SECRET_KEYS:
        return f"Leave it out. Export the key, and give the variable's name in {section}.key_variable."
    return "Leave it out. The hub's token belongs in HF_TOKEN, and a file behind a password has to be fetched first."


def _secret_in_setting(key: str, value: object, keys: Mapping[str, str]) -> str | None:
    texts = list(_texts(value))
    if key in ADDRESSES and any(mark in text for text in texts for mark in "@?#"):
        return "an address with a password or query"
    if key in KEY_VARIABLES and not all(VARIABLE_NAME.fullmatch(text) for text in texts if text):
        return "something other than a variable's name, such as MY_API_KEY"
    if found := _secret_in_texts(value, keys):
        return found
    return _named_secret(value) if key in PASSED_ON else None


def _texts(value: object) -> Iterator[str]:
    """Yields every text in a value, at any depth, with the keys of its mappings."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping):
        yield from _texts(list(value.items()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _texts(item)


def _secret_in_texts(value: object, keys: Mapping[str, str]) -> str | None:
    text = "\n".join(_texts(value))
    if URL_WITH_LOGIN.search(text):
        return "an address with a user or password"
    if any(_named_secret(query) for query in URL_QUERY.findall(text)):
        return "an address with a key in its query"
    for variable, key in keys.items():
        if key in text:
            return f"the value of {variable}"
    return "what looks like an API key" if KEY_SHAPE.search(text) else None


def _named_secret(value: object) -> str | None:
    for name in _names_with_values(value):
        if _is_secret_name(name):
            return f"a value for {name}"
    return None


def _names_with_values(value: object) -> Iterator[str]:
    """Yields each name that is given a value: in a mapping, as a flag among arguments, or within a text."""
    if isinstance(value, str):
        yield from NAME_WITH_VALUE.findall(value)
        yield from re.findall(r"(?<!\S)(--[\w.-]++)\s++(?!--)\S", value)
    elif isinstance(value, Mapping):
        for name, inner in value.items():
            if inner is not None and not isinstance(inner, bool):
                yield str(name)
            describes_fields = name == "properties" and isinstance(inner, Mapping)  # as a JSON schema does
            yield from _names_with_values(list(inner.values()) if describes_fields else inner)
    elif isinstance(value, list | tuple):
        for flag, following in pairwise(map(str, value)):
            if re.fullmatch(r"--[\w.-]+", flag) and not following.startswith("--"):
                yield flag
        for item in value:
            yield from _names_with_values(item)


def _is_secret_name(name: str) -> bool:
    words = [word.lower() for word in WORD.findall(name)]
    if SECRET_WORDS.intersection(words) or ABBREVIATED_FLAG.fullmatch(name):
        return True
    if len(words) > 1 and words[-2] in HARMLESS_BEFORE:
        return False
    return bool(words and SECRET_ENDING.fullmatch(words[-1]))


def _keys_in_environment(*named: str) -> dict[str, str]:
    """Returns the values of the variables that hold keys, which a shell may have expanded into a setting."""
    variables = [name for name in os.environ if name in named or SECRET_VARIABLE.fullmatch(name)]
    values = {name: os.environ[name].strip() for name in variables}
    return {name: value for name, value in values.items() if len(value) >= SHORTEST_KEY}
