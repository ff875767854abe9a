"""A step's samples as JSON Lines, for replay."""

import codecs
import math
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from megatron_alive.base.errors import UserError
from megatron_alive.base.json_files import decode_array, encode_array, encode_lines
from megatron_alive.models.architecture import Architecture
from megatron_alive.objective.samples import Ids, Routes, Sample
from megatron_alive.objective.terms import KINDS, Kind

# The keys of a sample's line, which are a stored format. So are `weight`, unless it is 1, and `routes`, as text.
STORED_FIELDS = (
    "document", "term", "prompt_ids", "response_ids", "advantage", "sampler_logprobs", "version", "token_versions",
    "hinted_prompt_ids",
)  # fmt: skip


def encode_samples(samples: Iterable[Sample]) -> bytes:
    return encode_lines(map(_record, samples))


def _record(sample: Sample) -> dict[str, Any]:
    record = {name: getattr(sample, name) for name in STORED_FIELDS if getattr(sample, name) is not None}
    if sample.weight != 1:
        record["weight"] = sample.weight
    if sample.routes is not None:
        record["routes"] = encode_array(sample.routes)
    return record


def read_samples(path: Path, vocabulary: int) -> list[Sample]:
    """Reads and checks a file of samples. Every token id must be below `vocabulary`."""
    samples = []
    with path.open("rb") as file:
        for number, line in enumerate(file, start=1):
            if line := line.removeprefix(codecs.BOM_UTF8).strip():
                try:
                    samples.append(_sample(orjson.loads(line), vocabulary))
                except orjson.JSONDecodeError as error:
                    raise UserError(f"{path}, line {number} is not JSON in UTF-8 ({error.msg}).") from None
                except ValueError as error:
                    raise UserError(f"{path}, line {number}: {error}.") from None
    return samples


def check_routes(path: Path, samples: Iterable[Sample], architecture: Architecture) -> None:
    """Raises unless the samples that a server wrote have routes, and all routes fit this model."""
    layers, chosen, experts = architecture.layers, architecture.active_experts, architecture.experts
    for sample in samples:
        if sample.routes is None:
            if sample.measures_gap:
                raise UserError(f"{path} has no routes. It was not recorded with actor.replay_routing=sampler.")
            continue
        ordered = np.sort(sample.routes[:, architecture.features.dense_layers :])
        if sample.routes.shape[1:] != (layers, chosen) or ordered.max() >= experts or not np.diff(ordered).all():
            raise UserError(
                f"{path} has routes of another model. In each of {layers} layers, a token should have {chosen} "
                f"different experts from 0 to {experts - 1}."
            )


def _sample(record: Any, vocabulary: int) -> Sample:
    if not isinstance(record, dict):
        raise ValueError("it should hold one JSON object")
    term: Any = record.get("term")
    document = record.get("document")
    if not isinstance(term, str) or term not in KINDS:
        raise ValueError(f"term is {term!r}, but should be one of {', '.join(KINDS)}")
    if type(document) is not int or document < 0:
        raise ValueError(f"document is {document!r}, but should be its index in the step, from 0")
    prompt, response = _ids(record, "prompt_ids", vocabulary), _ids(record, "response_ids", vocabulary)
    version = record.get("version")
    if version is not None and (type(version) is not int or version < 0):
        raise ValueError(f"version is {version!r}, but should be the step whose weights sampled it, from 0")
    token_versions = _token_versions(record.get("token_versions"), version, len(response))
    routes = _routes(record.get("routes"), len(prompt) + len(response) - 1)
    weight = record.get("weight", 1.0)
    if not _are_numbers([weight]) or weight < 0:
        raise ValueError(f"weight is {weight!r}, but should be a number from 0")
    if KINDS[term] is Kind.LIKELIHOOD:
        return Sample(document, term, prompt, response, None, None, version, token_versions, routes, None, weight)
    advantage, logprobs, hinted = record.get("advantage"), record.get("sampler_logprobs"), None
    if KINDS[term] is Kind.HINTED:
        advantage, hinted = None, _ids(record, "hinted_prompt_ids", vocabulary)
    elif not _are_numbers([advantage]):
        raise ValueError(f"advantage is {advantage!r}, but a {term} sample needs a number")
    if logprobs is None and KINDS[term] is Kind.OFF_POLICY:
        raise ValueError(f"a {term} sample needs sampler_logprobs, to correct for the prompt that it was sampled after")
    if logprobs is not None and not (_are_numbers(logprobs) and len(logprobs) == len(response)):
        raise ValueError(f"sampler_logprobs should be a list of {len(response)} numbers, one for each response id")
    logprobs = None if logprobs is None else np.array(logprobs, np.float32)
    return Sample(
        document, term, prompt, response, advantage, logprobs, version, token_versions, routes, hinted, weight
    )


def _routes(text: Any, tokens: int) -> Routes | None:
    if text is None:
        return None
    with suppress(ValueError, TypeError, MemoryError):
        routes = decode_array(text)
        if routes.dtype in (np.uint8, np.uint16) and routes.ndim == 3 and len(routes) == tokens:
            return routes
    raise ValueError(f"routes should be a .npy file in base64, of uint8 or uint16, in the shape ({tokens}, layers, k)")


def _token_versions(versions: Any, first: int | None, tokens: int) -> Ids | None:
    if versions is None:
        return None
    are_steps = isinstance(versions, list) and all(type(step) is int and 0 <= step < 2**31 for step in versions)
    if not (are_steps and len(versions) == tokens and min(versions) == first):
        raise ValueError(f"token_versions should be {tokens} steps, one for each response id, and version their least")
    return np.array(versions, np.int32)


def _ids(record: dict[str, Any], key: str, vocabulary: int) -> Ids:
    ids = record.get(key)
    if not isinstance(ids, list) or set(map(type, ids)) != {int}:
        raise ValueError(f"{key} should be a list of at least one token id")
    if min(ids) < 0 or max(ids) >= vocabulary:
        wrong = min(ids) if min(ids) < 0 else max(ids)
        raise ValueError(f"{key} holds {wrong}, but the model's ids run from 0 to {vocabulary - 1}")
    return np.array(ids, np.int32)


def _are_numbers(values: Any) -> bool:
    return isinstance(values, list) and set(map(type, values)) <= {int, float} and all(map(math.isfinite, values))
