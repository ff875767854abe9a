"""Reads and writes the JSON and JSON Lines files of models and runs."""

import base64
import codecs
import io
import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from megatron_alive.base.errors import UserError


def read_json(path: Path) -> dict[str, Any]:
    """Reads a file that holds one JSON object."""
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise UserError(f"{path.parent} has no {path.name}.") from None
    except (OSError, ValueError) as error:
        raise UserError(f"{path} cannot be read as JSON: {error}.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} should hold a JSON object, but holds a {type(content).__name__}.")
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def read_lines(path: Path) -> list[dict[str, Any]]:
    """Reads a JSON Lines file that a run appends to.

    An absent file has no lines, and a last line that a kill cut short is left out.
    """
    if not path.exists():
        return []
    *lines, unterminated = path.read_bytes().removeprefix(codecs.BOM_UTF8).split(b"\n")
    with suppress(ValueError):  # It may be complete, and only lack its line break.
        if isinstance(json.loads(unterminated), dict):
            lines.append(unterminated)
    try:
        return [dict(json.loads(line)) for line in lines if line.strip()]
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} has a line that is not a JSON object ({error}). Mend or remove that line.") from None


def encode_lines(records: Iterable[dict[str, Any]]) -> bytes:
    """Encodes records as JSON Lines. They may hold numpy arrays."""
    options = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE
    return b"".join(orjson.dumps(record, option=options) for record in records)


def encode_array(array: NDArray[Any]) -> str:
    """Returns an array as text, in the form in which vLLM sends one: a `.npy` file in base64."""
    file = io.BytesIO()
    np.lib.format.write_array(file, array, allow_pickle=False)
    return base64.b64encode(file.getbuffer()).decode()


def decode_array(text: str) -> NDArray[Any]:
    """Raises ValueError if the text is not such an array."""
    return np.lib.format.read_array(io.BytesIO(base64.b64decode(text, validate=True)), allow_pickle=False)
