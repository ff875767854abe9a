"""Worst-case corpora, settings and run folders. Each function prepares an input of a size, and returns the work.

Files are written to the current folder.
"""

import json
import zlib
from collections.abc import Callable
from pathlib import Path

from megatron_alive import load_config
from megatron_alive.config.schema import DataConfig
from megatron_alive.corpus.index import Index
from megatron_alive.corpus.source import Source
from megatron_alive.corpus.stream import Corpus
from megatron_alive.models.locate import locate_model
from megatron_alive.report.page import report
from megatron_alive.text.tokenizer import PlainTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SENTENCE = "The baker sells twelve loaves before noon and nine after it. "
WORD = b"BT /F 9 Tf 50 50 Td (loaves) Tj ET\n"  # in a PDF
USUAL = 10**6  # characters

Work = Callable[[], object]
Case = Callable[[int], Work]


def repeated(unit: str, size: int) -> str:
    return unit * (size // len(unit))


def indexed(name: str, content: Callable[[int], str]) -> Case:
    """Returns a case that reads a corpus file into its index."""

    def case(size: int) -> Work:
        Path(name).write_text(content(size))
        return lambda: Index(Source(DataConfig(path=name)), Path("cache"))

    return case


def long_rows(count: int) -> Work:
    """A Parquet file of a few kilobytes, whose rows are one text of 20 MB."""
    import pyarrow as pa
    from pyarrow import parquet

    texts = pa.DictionaryArray.from_arrays([0] * count, [repeated(SENTENCE, 20 * USUAL)])
    parquet.write_table(pa.table({"text": texts}), "corpus.parquet", compression="zstd", store_schema=False)
    return lambda: Index(Source(DataConfig(path="corpus.parquet")), Path("cache"))


def drawn_pdf(drawing: bytes, pages: int = 1) -> bytes:
    """Returns a PDF of which every page has this content."""
    packed, kids = zlib.compress(drawing), " ".join(f"{4 + number} 0 R" for number in range(pages))
    font = "/Font << /F << /Type /Font /Subtype /Type1 /BaseFont /Helvetica >> >>"
    page = f"<< /Type /Page /Parent 2 0 R /MediaBox [0 0 600 800] /Resources << {font} >> /Contents 3 0 R >>"
    objects = [
        b"<< /Type /Catalog /Pages 2 0 R >>",
        f"<< /Type /Pages /Kids [{kids}] /Count {pages} >>".encode(),
        b"<< /Filter /FlateDecode /Length %d >>\nstream\n%b\nendstream" % (len(packed), packed),
        *[page.encode()] * pages,
    ]
    body = b"".join(b"%d 0 obj\n%b\nendobj\n" % numbered for numbered in enumerate(objects, start=1))
    return b"%PDF-1.4\n" + body + b"trailer\n<< /Root 1 0 R >>\n%%EOF\n"


def pdf(drawing: Callable[[int], bytes], pages: Callable[[int], int] = lambda _size: 1) -> Case:
    def case(size: int) -> Work:
        Path("corpus.pdf").write_bytes(drawn_pdf(drawing(size), pages(size)))
        return lambda: Index(Source(DataConfig(path="corpus.pdf")), Path("cache"))

    return case


def record(columns: Callable[[int], dict[str, str]]) -> Case:
    return indexed("corpus.jsonl", lambda size: json.dumps(columns(size)))


def solution(unit: str, before: str = "", after: str = "") -> Case:
    return record(lambda size: {"question": "Why?", "solution": before + repeated(unit, size) + after})


def long_record(is_cut: bool) -> Case:
    """Returns a case that draws the first document from a corpus of one question-and-answer record."""

    def case(size: int) -> Work:
        Path("corpus.jsonl").write_text(json.dumps({"question": "How many?", "answer": repeated(SENTENCE, size)}))
        tokenizer = PlainTokenizer(json.loads((locate_model(MODEL, ["tokenizer.json"]) / "tokenizer.json").read_text()))
        token_starts = tokenizer.token_starts if is_cut else None
        return lambda: Corpus(DataConfig(path="corpus.jsonl"), token_starts, 0).documents(0, 1)

    return case


def linked_folders(size: int) -> Work:
    """Each folder has a file, a link to the top and a link to itself."""
    for number in range(size):
        folder = Path("corpus", f"{number:05}")
        folder.mkdir(parents=True)
        (folder / "a.txt").write_text(SENTENCE)
        (folder / "up").symlink_to("..")
        (folder / "again").symlink_to(".")
    return lambda: list(Source(DataConfig(path="corpus/**/*.txt")))


def recipe(content: Callable[[int], str]) -> Case:
    def case(size: int) -> Work:
        Path("recipe.yaml").write_text(f"teacher:\n  options: {content(size)}")
        return lambda: load_config("model.path=m", "recipe.yaml")

    return case


def aliases(levels: int) -> str:
    lists = [f"k{level + 1}: &k{level + 1} [{f'*k{level}, ' * 10}]" for level in range(levels)]
    return f"{{k0: &k0 x, {', '.join(lists)}}}"


def reported(steps: int) -> Work:
    """Each step has one episode of the paper's size: 8 tasks of 16 solutions and critiques of about 1,024 tokens."""
    text = repeated(SENTENCE, 4800)
    task = {"text": text, "solutions": [{"text": text, "critique": text}] * 16}
    Path("episodes").mkdir()
    for step in range(1, steps + 1):
        Path(f"episodes/step_{step:06}.jsonl").write_text(json.dumps({"document": text, "tasks": [task] * 8}) + "\n")
    Path("metrics.jsonl").write_text("".join(f'{{"step": {step + 1}, "entropy": 1}}\n' for step in range(steps)))

    def work() -> str:
        report([Path()], None)
        return f"a page of {Path('report.html').stat().st_size / 1e6:.1f} MB"

    return work


# Each case with its usual size and the unit of that size.
INPUTS: dict[str, tuple[Case, int, str]] = {
    "corpus: closing braces": (solution("x}", before="\\boxed{1}"), USUAL, "characters"),
    "corpus: unclosed boxes": (solution("\\boxed{"), USUAL, "characters"),
    "corpus: #### then spaces": (solution(" ", before="####", after="\nx"), USUAL, "characters"),
    "corpus: a run of quotes": (record(lambda size: {"text": '"' * size}), USUAL, "characters"),
    "corpus: an answer that repeats": (
        record(lambda size: {"question": "Why?", "solution": "a" * size, "answer": "a" * (size // 2)}),
        USUAL,
        "characters",
    ),
    "corpus: notes in a patch": (
        record(lambda size: {"problem_statement": "Why?", "patch": "@@ -1 +1 @@\n-a\n" + repeated("\\ x\n", size)}),
        USUAL,
        "characters",
    ),
    "corpus: quotes above a CSV header": (
        indexed("corpus.csv", lambda size: (repeated(",'a", size // 30) + "\n") * 30 + "id,text\n1,a\n"),
        USUAL,
        "characters",
    ),
    "corpus: TSV quotes that never close": (
        indexed("corpus.tsv", lambda size: "id\ttext\n" + repeated(f'1"\t"{SENTENCE}\n', size)),
        USUAL,
        "characters",
    ),
    "corpus: a long record, chunked": (long_record(is_cut=True), USUAL, "characters"),
    "corpus: a long record, as a fixed question": (long_record(is_cut=False), USUAL, "characters"),
    "corpus: one long item in a JSON list": (
        indexed("corpus.json", lambda size: f'[{{"text": "a", "blob": "{"a" * size}"}}]'),
        20 * USUAL,
        "characters",
    ),
    "corpus: a CSV row of commas": (
        indexed("corpus.csv", lambda size: "id,text\n1,a" + "," * size),
        6 * USUAL,
        "characters",
    ),
    "corpus: a CSV header of commas": (
        indexed("corpus.csv", lambda size: "id,text" + "," * size + "\n1,a"),
        200_000,
        "characters",
    ),
    "corpus: empty lists in a JSON line": (
        indexed("corpus.jsonl", lambda size: '{"text": "a", "lists": [' + repeated("[],", size) + "[]]}"),
        6 * USUAL,
        "characters",
    ),
    "corpus: one long text in every Parquet row": (long_rows, 6, "rows"),
    "corpus: a much-drawn PDF page": (pdf(lambda size: WORD * size), 400_000, "words"),
    "corpus: PDF pages that share a slow drawing": (
        pdf(lambda _size: WORD + b"q Q\n" * USUAL, pages=lambda size: size),
        30,
        "pages",
    ),
    "corpus: exponents in HTML": (
        indexed("corpus.html", lambda size: repeated(f"<p>{SENTENCE}2<sup>3</sup><math><mi>x</mi></math></p>", size)),
        USUAL // 2,
        "characters",
    ),
    "corpus: tiny HTML elements": (indexed("corpus.html", lambda size: "<p>a" * size), 30_000, "elements"),
    "corpus: links in circles": (linked_folders, 100, "folders"),
    "YAML: aliases of aliases": (recipe(aliases), 3, "levels"),
    "YAML: an alias of itself": (recipe(lambda size: f"&a {{k: [{'*a, ' * size}]}}"), 1000, "aliases"),
    "YAML: nesting": (recipe(lambda size: "{k: " * size + "}" * size), 600, "levels"),
    "YAML: many keys": (recipe(lambda size: json.dumps(dict.fromkeys(range(size), 1))), 2000, "keys"),
    "report: episodes of the paper's size": (reported, 24, "steps"),
}
