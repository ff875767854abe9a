"""Source files, HTML, PDF and embedded images, and folders that mix them. The texts are model-written."""

import base64
import json
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from megatron_alive.config.schema import DataConfig
from megatron_alive.corpus import pages, source
from megatron_alive.corpus.stream import Corpus
from tests.corpus.test_chunking import token_starts
from tools.bench.growth_files import drawn_pdf

PROSE = [
    "The ferry leaves the café at dawn, and crosses the sound in about forty minutes when the wind is light.",
    "In winter the crew clears ice from the deck before any passenger boards, which can take a whole hour.",
    "Tickets are sold on board, and a bicycle travels for nothing as long as there is room beside the cabin.",
]
IMAGE = random.Random(0).randbytes(1000)
URI = "data:image/png;base64," + base64.b64encode(IMAGE).decode()
WRAPPED = "data:image/png;base64," + base64.encodebytes(IMAGE).decode().strip()
PAGE = f"""<!doctype html><html><head><meta charset="iso-8859-1"><script>track()</script></head><body>
<nav><a href="/">Home</a> <a href="/shop">Shop</a></nav><article><img src="{URI}">
{"".join(f"<p>{paragraph}</p>" for paragraph in PROSE)}</article><footer>All rights reserved</footer></body></html>"""
CODE = "def double(x):\n    return 2 * x"
LOCK = f"/Encrypt << /Filter /Standard /V 1 /R 2 /P -4 /O <{'1' * 64}> /U <{'2' * 64}> >> /ID [<00> <00>]"


def pdf(*page_lines, trailer="", rotation=0, matrix="1 0 0 1 50 750"):
    """A PDF whose pages have these lines. The matrix says where they start, and in which direction they run."""
    kids = " ".join(f"{3 + 2 * number} 0 R" for number in range(len(page_lines)))
    objects = ["<< /Type /Catalog /Pages 2 0 R >>", f"<< /Type /Pages /Kids [{kids}] /Count {len(page_lines)} >>"]
    for lines in page_lines:
        font = "/Font << /F << /Type /Font /Subtype /Type1 /BaseFont /Helvetica /Encoding /WinAnsiEncoding >> >>"
        page = f"/Type /Page /Parent 2 0 R /MediaBox [0 0 600 800] /Rotate {rotation} /Resources << {font} >>"
        drawn = f"BT /F 9 Tf 12 TL {matrix} Tm " + " ".join(f"({line}) Tj T*" for line in lines) + " ET"
        objects.append(f"<< {page} /Contents {len(objects) + 2} 0 R >>")
        objects.append(f"<< /Length {len(drawn)} >>\nstream\n{drawn}\nendstream")
    content, table = "%PDF-1.4\n", f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, body in enumerate(objects, start=1):
        table += f"{len(content):010} 00000 n \n"
        content += f"{number} 0 obj\n{body}\nendobj\n"
    end = f"trailer\n<< /Size {len(objects) + 1} /Root 1 0 R {trailer} >>\nstartxref\n{len(content)}\n%%EOF\n"
    return (content + table + end).encode("cp1252")


def write(folder, files):
    for name, content in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_the_main_text_of_a_page_in_unicode_or_the_encoding_that_it_declares(read, encoding):
    (text,) = read("a.HTML", PAGE.encode(encoding))
    assert text.splitlines() == PROSE


@pytest.mark.parametrize("start", ["<html><BODY>", "<!doctype html><title>Notes</title>"])
def test_a_plain_page_keeps_its_headings_and_lists(read, start):
    paragraphs = "".join(f"<p>{paragraph}</p>" for paragraph in PROSE)
    (text,) = read("a.html", f"{start}<nav>Home</nav><h1>The ferry</h1>{paragraphs}<ul><li>Ropes<li>Fuel</ul>")
    assert text.splitlines() == ["The ferry", *PROSE, "- Ropes", "- Fuel"]


def test_a_fragment_of_a_page_and_pages_that_cannot_be_read(read, monkeypatch):
    assert read("a.htm", f"<p>{PROSE[0]}</p>") == [PROSE[0]]
    assert "holds no document" in read("a.html", "<html><script>draw()</script></html>", status=2)
    assert "data.encoding" in read("a.html", f"<p>{PROSE[0]}</p>".encode("cp1252"), status=2)
    monkeypatch.setattr(pages, "MAX_HTML", 100)
    assert "that an HTML file may take" in read("a.html", PAGE, status=2)


def test_a_pdf_keeps_every_line_and_loses_its_line_end_hyphens(read):
    fares = [
        ["Harbour Notes", text, "A time-table of sail-", "ings is kept.", "The fare is", str(7 * len(text))]
        for text in PROSE
    ]
    expected = ["\n".join(lines).replace("sail-\nings", "sailings") for lines in fares]
    assert read("a.pdf", pdf(*fares)) == ["\n\n".join(expected)]


@pytest.mark.parametrize("matrix", ["1 0 0 1 50 750", "0 1 -1 0 50 50", "-1 0 0 -1 550 50", "0 -1 1 0 550 750"])
def test_the_lines_of_a_turned_page_stay_apart_and_in_order(read, matrix):
    lines = ["Passengers on each of the four days", "48", "7", "9", "1200"]
    for rotation in (0, 90, 180, 270):
        assert read("a.pdf", pdf(lines, rotation=rotation, matrix=matrix)) == ["\n".join(lines)]


def test_what_lies_beyond_a_pages_edge_is_no_text(read):
    content = pdf(["On the café's page", "15", "", "", "Cropped away"], matrix="1 0 0 1 50 20")
    assert read("a.pdf", content) == ["On the café's page\n15"]


@pytest.mark.parametrize(
    ("limit", "value", "cause"), [("PDF_MEGABYTES", 100, "100 MB of memory"), ("MAX_RECORD", 99, "of text")]
)
def test_a_pdf_past_a_limit_is_refused_and_the_next_is_read(read, monkeypatch, limit, value, cause):
    monkeypatch.setattr(pages, limit, value)
    words = 600_000 if limit == "PDF_MEGABYTES" else 1
    content = drawn_pdf(b"BT /F 9 Tf 50 50 Td (ferry) Tj ET\n" * words, pages=30)
    assert cause in read("a.pdf", content, status=2)
    assert read("b.pdf", pdf(["Fine."])) == ["Fine."]


def test_a_pdf_that_takes_too_long_is_refused(read, monkeypatch):
    monkeypatch.setattr(pages, "PDF_SECONDS", 0)
    assert "s that a PDF of its size may" in read("a.pdf", drawn_pdf(b"q Q\n" * 10**6, pages=500), status=2)


# The wrappers are, in short, those of MediaWiki's Math extension, KaTeX, MathJax 2 and 3, and Sphinx's imgmath.
SQUARE = "<msup><mi>v</mi><mn>2</mn></msup>"
ANNOTATED = f'<semantics>{SQUARE}<annotation encoding="application/x-tex">v^2</annotation></semantics>'
FORMULAS = {
    "5<sup>3</sup> or CO<sub>2</sub> or e<sup>x<sub>1</sub></sup>": "5^{3} or CO_{2} or e^{x_{1}}",
    'in 1903<sup class="reference"><a href="#n">4</a></sup>, the 2<sup>nd</sup>': "in 1903^{4}, the 2nd",
    '7<span style="vertical-align:super">2</span>': "7^{2}",
    '<time datetime="1903-05-01">1 May</time>': "1 May",
    '<span class="mwe-math-element"><span class="mwe-math-mathml-inline" style="display: none;">'
    f'<math alttext="v^2">{ANNOTATED}</math></span><img class="mwe-math-fallback-image-inline" alt="v^2"></span>': (
        r"\(v^2\)"
    ),
    f'<span class="katex"><span class="katex-mathml"><math>{ANNOTATED}</math></span>'
    '<span class="katex-html" aria-hidden="true">v2</span></span>': r"\(v^2\)",
    '<span class="MathJax_Preview">v2</span><script type="math/tex">v^2 < 9</script>': r"\(v^2 < 9\)",
    '<mjx-container class="MathJax"><svg></svg>'
    f"<mjx-assistive-mml><math>{SQUARE}</math></mjx-assistive-mml></mjx-container>": r"\(v^{2}\)",
    f"<math><mfrac><mn>1</mn><msqrt>{SQUARE}<mo>+</mo><mn>3</mn></msqrt></mfrac></math>": (
        r"\(\frac{1}{\sqrt{v^{2} + 3}}\)"
    ),
    '<img class="math" src="f.png" alt="v^2">': r"\(v^2\)",
}


@pytest.mark.parametrize("markup", FORMULAS, ids=range(len(FORMULAS)))
def test_a_page_keeps_its_formulas_exponents_and_dates_wherever_they_stand(read, markup):
    table = f"<table><tr><td>Drag</td><td>{markup}</td></tr></table>"
    body = f"<p>{PROSE[0]} So {markup} holds.</p>{table}<center>{markup}</center><p>{PROSE[1]}</p>"
    (text,) = read("a.html", f"<article>{body}</article>")
    formula = FORMULAS[markup]
    lines = [f"{PROSE[0]} So {formula} holds.", f"| Drag | {formula} |", formula, PROSE[1]]
    assert [line.strip() for line in text.splitlines() if line] == lines


def test_a_short_page_keeps_an_exponent_in_its_line(read):
    page = "<article><h1>Fares</h1>\n<p>A ticket costs 2<sup>4</sup> pence.</p>\n</article>"
    assert "A ticket costs 2^{4} pence." in read("a.html", page)[0]


@pytest.mark.parametrize(("unit", "number"), [("<b>a</b>", 250_000), ("<tr><td colspan=100>a", 2500)])
def test_a_page_of_too_many_elements_is_refused(read, unit, number):
    assert "more than the 250,000 elements" in read("a.html", "<table>" + unit * number, status=2)


def test_what_our_commands_wrote_is_no_corpus(read, alive):
    released = Path(__file__).parents[1] / "released/format_1_last"
    for name, target in (("run", "runs/alive"), ("evaluation", "scores")):
        shutil.copytree(released / name, target, ignore=shutil.ignore_patterns("checkpoints"))
    write(".", {"notes/a.jsonl": '{"text": "Mine."}', "notes/config.yaml": (released / "run/config.yaml").read_text()})
    for pattern in (".", "**/*.jsonl", "*", str(Path.cwd())):
        assert read(pattern) == ["Mine."]
    assert "runs/alive is a run's folder" in alive("corpus", ".", "--stats")[1]
    assert "is a run's folder" in read("runs/alive", status=2)
    assert read("runs/alive/episodes")
    write("runs/alive", {"b.txt": "Beside the run."})
    assert read("runs/alive") == ["Beside the run."]


def test_stats_counts_the_files_that_it_does_not_name(read, alive):
    write(
        "set",
        {"a.py": CODE} | {f"{kind}{n}.{end}": "x" for n in range(40) for kind, end in [("p", "png"), ("dist/", "js")]},
    )
    lines = alive("corpus", "set", "--stats")[1].splitlines()
    assert len(lines) < 20
    assert [line.split("and 35 more that are ")[1] for line in lines if "35 more" in line] == [
        "vendored or built",
        "of other suffixes",
    ]


def test_stats_lists_every_file_that_cannot_be_read(read):
    bad = {
        "a.jsonl": ('{"text": "a"}\n{"text": "b"}\n{"text', "line 3 is not JSON"),
        "b.parquet": ("PAR1", "not a whole Parquet"),
        "c.py": (b"\xe9t\xe9", "not text in UTF-8"),
        "cut.pdf": (pdf(PROSE)[:200], "is damaged"),
        "empty.pdf": ("", "is empty"),
        "locked.pdf": (pdf(PROSE, trailer=LOCK), "is encrypted"),
        "scan.pdf": (pdf([], []), "scanned or blank"),
    }
    write("set", {name: content for name, (content, _) in bad.items()} | {"good.txt": "Fine."})
    Path("set/0.csv").symlink_to("moved.csv")
    Path("mix.yaml").write_text("data: {sources: [{path: '*.tsv'}, {path: set, formats: all}]}")
    missing, link, *lines = read("mix.yaml", None, "--stats", status=2).splitlines()
    assert "matches none" in missing and "is a link to moved.csv" in link
    for line, (name, (_, cause)) in zip(lines, bad.items(), strict=True):
        assert name in line and cause in line


def test_a_page_that_the_parser_would_read_only_in_part_is_refused(read):
    assert "more than 256 deep" in read("a.html", "<body>" + "<div>A line. " * 300, status=2)


@pytest.mark.parametrize(("name", "library"), [("a.html", "trafilatura"), ("a.pdf", "pypdfium2")])
def test_a_missing_library_is_named(read, monkeypatch, name, library):
    monkeypatch.setitem(sys.modules, library, None)
    assert f"needs {library}, which is not installed. Install the `documents` extra" in read(name, "", status=2)


def test_a_mixed_folder_is_read_whole_but_a_datasets_scripts_only_when_asked_for(read, alive):
    write("set", {"a.md": "Notes.", "b.py": CODE, "c/d.html": f"<p>{PROSE[0]}</p>", "e.pdf": pdf(PROSE[1:2])})
    assert read("set") == ["Notes.", CODE, *PROSE[:2]]
    write("data", {"a.jsonl": '{"text": "One."}', "make.py": CODE, "README.md": "About it."})
    assert read("data") == ["One."]
    assert "set data.formats=all" in alive("corpus", "data")[2]
    assert read("data", None, "data.formats=all") == ["One.", CODE]
    assert read("set", None, "data.formats=[pdf, code]") == read("set/*.p*") == [CODE, PROSE[1]]
    assert read("set/c") == PROSE[:1]
    assert "'pdf'" in read("set", None, "data.formats=word", status=2)


def test_vendored_minified_and_generated_code_is_left_out_unless_it_is_named(read, alive):
    others = {
        "node_modules/x/index.js": "let x = 1",
        "node_modules/x/README.md": "About x.",
        "app.min.js": "let a=1",
        "packed.js": "var a=1;" * 200,
        "api_pb2.py": "x = 1",
        "table.go": "// Code generated by stringer. DO NOT EDIT.\npackage main",
    }
    write("build/repo", {"main.py": CODE, "lib.RS": "// Ids are auto-generated.\nfn main() {}", **others})
    assert read("build/repo", None, "data.formats=all") == ["// Ids are auto-generated.\nfn main() {}", CODE]
    stats = alive("corpus", "build/repo", "data.formats=all", "--stats")[1]
    assert [stats.count(reason) for reason in ("vendored", "is minified", "is generated")] == [2, 2, 2]
    assert read("build/repo/node_modules/**/*.js") == ["let x = 1"]
    assert read("build/repo/app.min.js") == ["let a=1"]
    assert Corpus(DataConfig(path="build/repo/*.py"), token_starts, 0).documents(0, 1)[0].is_code


@pytest.mark.parametrize(
    ("image", "left"),
    [
        (f'![A map]({URI} "title")', "A map"),
        (f"![]({WRAPPED})", ""),
        (f'<IMG alt="x" src="{URI.replace("+", "%2B")}" />', ""),
        (f"\n[image1]: <{URI}>", "\n"),
        (f"{WRAPPED}\nWords", "\nWords"),
        (f"{URI}\nIt's", "\nIt's"),
        ('"data:image/png;base64," + encoded', '"data:image/png;base64," + encoded'),
    ],
    ids=range(7),
)
def test_embedded_images_are_no_text(read, alive, image, left):
    assert read("a.md", f"Before {image} after.") == [f"Before {left} after."]
    turns = [{"role": role, "content": f"Before {image} after."} for role in ("user", "assistant")]
    Path("a.jsonl").write_text(json.dumps({"messages": turns}))
    document = json.loads(alive("corpus", "a.jsonl", "grpo")[1])
    assert document["question"] == document["solution"] == f"Before {left} after."
    assert document["text"] == f"Before {left} after.\n\nBefore {left} after."


@pytest.mark.parametrize("uri", [URI, WRAPPED], ids=["one line", "wrapped"])
def test_an_image_across_the_edges_of_blocks(read, monkeypatch, uri):
    monkeypatch.setattr(source, "TEXT_BLOCK", 300)
    for words in range(100, 152, 3):
        assert " ".join(read("a.md", f"{'a ' * words}![b]({uri}) c")).split() == [*"a" * words, "b", "c"]


@pytest.mark.parametrize("unit", ["data:", "![", "<img ", "\n[", "![](data:;base64,AAAAAAAAAAAAAAAA ", "A" * 59 + "\n"])
def test_markup_that_never_closes_takes_no_quadratic_time(read, unit):
    start = time.process_time()
    read("a.md", f"<img {URI}" + unit * (500_000 // len(unit)) + " end")
    assert time.process_time() - start < 5


# ea7294a gave these fingerprints. A run that stored one must not take today's documents for its own.
@pytest.mark.parametrize(("path", "fingerprint"), [("set", "6cc68885e903d490"), ("set/b.py", "4e43362cfc50b1be")])
def test_what_the_first_release_read_otherwise_has_another_fingerprint(tmp_path, path, fingerprint):
    turns = [{"role": "user", "content": "When?"}]
    files = {"a.md": f"A map: ![]({URI})", "b.py": CODE, "c.html": PAGE, "vendor/d.txt": PROSE[0]}
    files["e.jsonl"] = json.dumps({"text": PROSE[1], "messages": turns})
    files["f.jsonl"] = json.dumps({"text": PROSE[2], "prompt": turns, "answer": "At dawn."})
    write(tmp_path / "set", files)
    data = DataConfig(path=str(tmp_path / path))
    assert Corpus(data, token_starts, 0).fingerprint != fingerprint


@pytest.mark.slow
def test_reading_them_does_not_import_torch(tmp_path):
    write(tmp_path, {"a.html": PAGE, "b.pdf": pdf(PROSE), "c.py": CODE})
    command = [sys.executable, "-X", "importtime", "-m", "megatron_alive.cli", "corpus", tmp_path, "--stats"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "documents   3" in result.stdout
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in result.stderr.splitlines()}
    assert "trafilatura" in imported and "torch" not in imported
