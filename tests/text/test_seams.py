"""Prompts that are put together from cached words, against the ids that the tokenizer gives the whole text."""

import json
import random
import shutil
import sys
import tracemalloc
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from importlib.resources import files
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from openai_harmony import HarmonyEncodingName, load_harmony_encoding
from tiktoken_ext import openai_public
from tokenizers import AddedToken, Regex, decoders, models, normalizers, trainers
from tokenizers import Tokenizer as Backend
from tokenizers.pre_tokenizers import ByteLevel, Digits, Metaspace, Sequence, Split
from transformers import LlamaTokenizer, PreTrainedTokenizerFast, Qwen2Tokenizer, Qwen3_5Tokenizer

from megatron_alive.models.locate import ASSETS, locate_model
from megatron_alive.text import seams
from megatron_alive.text.templates import Piece
from megatron_alive.text.tokenizer import Tokenizer

CONTROL = "<|end|>"
SPACES = [" "] * 12 + ["  ", "    ", "\n", "\n\n", "\r\n", "\t", *"\x0b\x1c\x85\xa0\u180e\u2000\u2028\u200b\u3000▁"]
OTHERS = [
    "the", "The", "tide", "a", "'s", "'LL", "'", "7", "123456", "٣", "½", ".", ",", "/", "?!", "<", "|>", "\\frac{",
    "é", "e\u0301", "\u0301", "\u0323\u0307", "\u0958", "\u1112\u1161", "\u11ab", "潮汐", "。", "ไทย", "🙂",
    "\0", "\x7f",
]  # fmt: skip
ON_THE_HUB = {"smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct", "granite": "ibm-granite/granite-3.1-1b-a400m-instruct"}
QWENS = {"qwen3": Qwen2Tokenizer, "qwen3.5": Qwen3_5Tokenizer}


def awkward(rng, longest=12):
    return "".join(rng.choices(SPACES + OTHERS, k=rng.randint(0, longest)))


@cache
def tangled(in_bytes):
    """Returns a vocabulary and merges that were learned without any split, so that every wrong cut changes the ids."""
    rng, backend = random.Random(0), Backend(models.BPE())
    backend.pre_tokenizer = ByteLevel(False, use_regex=False) if in_bytes else Metaspace(split=False)
    alphabet = ByteLevel.alphabet() if in_bytes else []
    trainer = trainers.BpeTrainer(vocab_size=2500, initial_alphabet=alphabet, special_tokens=["<unk>"])
    backend.train_from_iterator((awkward(rng) for _ in range(3000)), trainer)
    model = json.loads(backend.to_str())["model"]
    return model["vocab"], list(map(tuple, model["merges"]))


def splitting(*patterns, behavior="isolated"):
    return Sequence([*(Split(Regex(each), behavior) for each in patterns), ByteLevel(False, use_regex=False)])


def tiktokens_pattern(encoding):
    with patch.object(openai_public, "load_tiktoken_bpe"):  # which would download the vocabulary
        return encoding()["pat_str"]


GPT_OSS = tiktokens_pattern(openai_public.o200k_harmony)
# What each changes of a byte-level tokenizer with GPT-2's pattern.
KEEP_SEAMS = {
    "gpt-oss": {"pre_tokenizer": splitting(GPT_OSS)},
    "digits first": {"pre_tokenizer": splitting(r"\p{N}{1,3}", GPT_OSS)},
    "prefix space": {"pre_tokenizer": Sequence([Digits(True), ByteLevel(True)])},
    "split metaspace": {"pre_tokenizer": Metaspace()},
    "added spaces": {
        "added": [AddedToken("  "), AddedToken("\n "), AddedToken("é潮"), AddedToken("tide", lstrip=True)]
    },
}
CROSS_SEAMS = {
    "no split": {"pre_tokenizer": ByteLevel(False, use_regex=False)},
    "whole metaspace": {"pre_tokenizer": Metaspace(split=False)},
    "phrases": {"pre_tokenizer": splitting(r"[\p{L} ]+|\S|\s+")},
    "trailing space": {"pre_tokenizer": splitting(r"\S+ ?|\s+")},
    "looking ahead": {"pre_tokenizer": splitting(r"\p{L}+(?= )|\S|\s+")},
    "gaps": {"pre_tokenizer": splitting(r"\p{N}")},
    "merged matches": {"pre_tokenizer": splitting(GPT_OSS, behavior="contiguous")},
    "stripped": {"normalizer": normalizers.Strip()},
    "added phrase": {"added": [AddedToken("e t"), AddedToken("' ")]},
    "added stripper": {"added": [AddedToken("tide", rstrip=True)]},
}
CACHED = [*ON_THE_HUB, "mistral", *QWENS, *KEEP_SEAMS]


def changed(pre_tokenizer=None, normalizer=None, added=()):
    backend = Backend(models.BPE(*tangled(not isinstance(pre_tokenizer, Metaspace)), unk_token="<unk>"))
    backend.pre_tokenizer, backend.normalizer = pre_tokenizer or ByteLevel(False), normalizer
    backend.decoder = decoders.ByteLevel()
    backend.add_tokens(list(added))
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=CONTROL)


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    """Qwen's tokenizers have transformers' own steps, and a tangled vocabulary. Mistral's is a real SentencePiece."""

    @cache
    def open_tokenizer(kind):
        if kind in ON_THE_HUB:
            return Tokenizer(locate_model(ON_THE_HUB[kind], ASSETS))
        folder = tmp_path_factory.mktemp("tokenizer")
        if kind == "mistral":
            shutil.copy(files("mistral_common") / "data" / "tokenizer.model.v1", folder / "tokenizer.model")
            LlamaTokenizer.from_pretrained(folder).save_pretrained(folder)
        elif kind in QWENS:
            QWENS[kind](*tangled(True)).save_pretrained(folder)
        else:
            changed(**(KEEP_SEAMS | CROSS_SEAMS)[kind]).save_pretrained(folder)
        return Tokenizer(folder)

    return open_tokenizer


def assert_as_transformers(tokenizer, pieces):
    text = "".join(piece.text for piece in pieces)
    assert tokenizer.encode_pieces(pieces).tolist() == tokenizer._hf.encode(text, add_special_tokens=False), pieces


def random_prompts(tokenizer, seed, count):
    """Their fields recur beside other neighbours, as a query does."""
    rng = random.Random(seed)
    fields = [Piece(awkward(rng), "query") for _ in range(30)] + [Piece(tokenizer._hf.eos_token)] * 6
    for _ in range(count):
        yield [rng.choice(fields) if rng.random() < 0.5 else Piece(awkward(rng)) for _ in range(rng.randint(0, 5))]


@pytest.mark.parametrize("kind", [*CACHED, *CROSS_SEAMS])
def test_awkward_text_has_the_ids_of_transformers(opened, kind):
    for pieces in random_prompts(opened(kind), seed=0, count=600):
        assert_as_transformers(opened(kind), pieces)


@pytest.mark.parametrize("kind", ["smollm2", "mistral", "qwen3.5", "added spaces"])
def test_a_space_may_stand_beside_any_kind_of_white_space_or_mark(opened, kind):
    """Python and the tokenizer's two regex engines each have their own idea of white space."""
    for character in map(chr, [*range(0x400), *range(0x1680, 0x3100), 0xFEFF]):
        if unicodedata.category(character) in ("Zs", "Zl", "Zp", "Cc", "Cf", "Mn"):
            assert_as_transformers(opened(kind), [Piece("a_ tide_  _ 7 _".replace("_", character))])


def test_the_real_gpt_oss_keeps_seams():
    library, rng = load_harmony_encoding(HarmonyEncodingName.HARMONY_GPT_OSS), random.Random(0)
    encode = partial(library.encode, disallowed_special=())
    backend = SimpleNamespace(encode_batch_fast=lambda texts, **_: [SimpleNamespace(ids=encode(*texts))])
    encoder = seams.CachedEncoder(backend)
    for _ in range(600):
        parts = [awkward(rng) for _ in range(3)]
        assert encoder.encode(parts).tolist() == encode("".join(parts))


@pytest.mark.parametrize("kind", CACHED)
def test_a_query_is_tokenised_once(opened, kind, monkeypatch):
    tokenizer, seen = opened(kind), []
    query = Piece(" ".join(f"w{number}" for number in range(300)), "query")
    for method in ("encode_batch", "encode_batch_fast"):
        encode = getattr(Backend, method)
        monkeypatch.setattr(
            Backend, method, lambda *given, own=encode, **more: seen.extend(given[1]) or own(*given, **more)
        )
    for number in range(5):
        tokenizer.encode_pieces([Piece(tokenizer._hf.eos_token), query, Piece(f" Is it s{number}?", "solution")])
    assert "".join(seen).count("w150") == 1


@pytest.mark.parametrize("kind", ["smollm2", "granite", "mistral", "qwen3"])
def test_a_field_that_spells_a_control_token_stays_text_when_the_template_has_used_it(opened, kind):
    tokenizer = opened(kind)
    end = tokenizer._hf.eos_token
    for field in ([f" is {end} so"], [f" is {end[:3]}", f"{end[3:]} so"]):
        own = tokenizer.encode_pieces([Piece("It"), *map(Piece, field), Piece(" then")]).tolist()
        spelled = tokenizer.encode_pieces([Piece("It"), *(Piece(text, "query") for text in field), Piece(" then")])
        assert tokenizer.text_end in own and tokenizer.text_end not in spelled
        assert tokenizer.decode(spelled.tolist()).strip() == f"It is {end} so then"


@pytest.mark.parametrize(
    "model",
    [models.BPE({"a": 0}, []), models.BPE({"a": 0, "Ġ": 1}, [], unk_token="?"), models.WordLevel({"a": 0, "Ġa": 1})],
)
def test_a_vocabulary_need_not_hold_every_character(tmp_path, model):
    backend = Backend(model)
    backend.pre_tokenizer = ByteLevel(False)
    PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(tmp_path)
    assert_as_transformers(Tokenizer(tmp_path), [Piece("a a")])


def test_a_field_that_a_normaliser_turns_into_a_control_token_stays_text(tmp_path):
    changed(normalizer=normalizers.NFC(), added=[AddedToken("<é>", normalized=True)]).save_pretrained(tmp_path)
    tokenizer = Tokenizer(tmp_path)
    (control,) = tokenizer.encode_pieces([Piece("<é>")])
    assert control not in tokenizer.encode_pieces([Piece("a <e\u0301> a", "query")])


@pytest.mark.parametrize("kind", ["smollm2", "granite", "qwen3", "added spaces"])
def test_any_ids_are_decoded_as_the_library_decodes_them(opened, kind):
    """Every token is tried, then broken characters, and ids past the vocabulary."""
    tokenizer, rng = opened(kind), random.Random(0)
    single_bytes = tokenizer._hf.convert_tokens_to_ids(sorted(ByteLevel.alphabet()))
    some = [*filter(None, single_bytes), *range(tokenizer.size - 10, tokenizer.size + 10)]
    for ids in (list(range(tokenizer.size + 10)), [*rng.choices(some, k=50_000), tokenizer.size]):
        is_same = tokenizer.decode(ids) == tokenizer._hf.backend_tokenizer.decode(ids, skip_special_tokens=False)
        assert is_same  # pytest would take minutes to show the difference


def test_threads_may_share_a_cache_that_keeps_filling_up(opened, monkeypatch):
    tokenizer, interval = opened("qwen3"), sys.getswitchinterval()
    monkeypatch.setattr(seams, "CACHE_BYTES", 3000)

    def check(seed):
        for pieces in random_prompts(tokenizer, seed % 2, count=200):
            assert_as_transformers(tokenizer, pieces)

    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(6) as threads:
            list(threads.map(check, range(6)))
    finally:
        sys.setswitchinterval(interval)


def test_the_caches_stay_within_their_bytes(monkeypatch):
    monkeypatch.setattr(seams, "CACHE_BYTES", 100_000)
    encoder = seams.CachedEncoder(changed().backend_tokenizer)
    tracemalloc.start()
    try:
        for text in range(300):
            encoder.encode([f" 潮{text}x{word}" for word in range(20)])
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 3 * seams.CACHE_BYTES
