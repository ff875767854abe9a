"""Reads the text of HTML and PDF files, with the libraries of the `documents` extra."""

import importlib
import re
import signal
import subprocess
import warnings
from pathlib import Path
from typing import Any

from megatron_alive.base.child import Child, NoReply
from megatron_alive.base.errors import UserError
from megatron_alive.corpus.document import MAX_RECORD
from megatron_alive.corpus.html_formulas import spell_out_formulas
from megatron_alive.corpus.images import with_short_images
from megatron_alive.corpus.readers import BLOCK, read_text

# In characters, without embedded images. A page is parsed at once, which takes many times its size in memory.
MAX_HTML = 8 * 2**20
MAX_ELEMENTS = 250_000
# What a PDF may take: so much, and so much more for each MB of the file.
PDF_MEGABYTES, PDF_MEGABYTES_PER_MB = 768, 2
PDF_SECONDS, PDF_SECONDS_PER_MB = 20, 10
_CHARSET = re.compile(r"""<meta\s[^<>]*charset=["']?([\w-]+)""", re.IGNORECASE)
_BODY = re.compile(r"<body\b[^<>]*>", re.IGNORECASE)
_CONTENT = re.compile(r"<(main|article)\b", re.IGNORECASE)
_PDF_READER = Child("megatron_alive.corpus.pdf_text", stderr=subprocess.DEVNULL)


def html_text(path: Path, encoding: str) -> str:
    """Returns a page's text without its menus, scripts and comments. It is empty if the page has nothing else."""
    trafilatura = _library("trafilatura", path)
    try:
        markup = _markup(path, encoding)
    except UserError:
        declared = _CHARSET.search(next(read_text(path, "latin-1", 4096), ""))
        if encoding or not declared:
            raise
        # Browsers read Latin-1 as Windows-1252, and pages rely on that.
        markup = _markup(path, "cp1252" if declared[1].lower() == "iso-8859-1" else declared[1])
    # trafilatura refuses a fragment, and drops the headings and lists of a page that marks no part as its content.
    if not _BODY.search(markup):
        markup = f"<html><body>{markup}"
    if not _CONTENT.search(markup):
        markup = _BODY.sub(r"\g<0><main>", markup, count=1)
    page = _parsed(path, markup)
    spell_out_formulas(page)
    _rename_what_would_be_dropped(page)
    return trafilatura.extract(page, include_comments=False) or ""


def _rename_what_would_be_dropped(page: Any) -> None:
    """trafilatura drops figures with all that they hold, and text that stands directly in a section."""
    for element in page.iter("figure"):
        if element.xpath(r".//pre or contains(., '\[') or contains(., '\(')"):
            element.tag = "div"
    for element in page.iter("center", "section"):
        if element.xpath("(. | span)/text()[normalize-space()]"):
            element.tag = "div"


def _parsed(path: Path, markup: str) -> Any:
    html = _library("lxml.html", path)
    parser = html.HTMLParser(encoding="utf-8", remove_comments=True, remove_pis=True)
    page = html.document_fromstring(markup.encode(errors="replace"), parser)
    if any(entry.type_name == "ERR_RESOURCE_LIMIT" for entry in parser.error_log):  # lxml stops there, with no error.
        raise UserError(f"{path} nests its elements more than 256 deep, perhaps by unclosed tags. Save it as text.")
    # trafilatura writes a table's cell out for each column that it spans, up to a hundred.
    spans = (min(int(span[:3]), 100) for span in page.xpath("//@colspan") if span.isdecimal())
    if sum(1 for _ in page.iter()) + sum(spans) > MAX_ELEMENTS:
        raise UserError(f"{path} has more than the {MAX_ELEMENTS:,} elements that an HTML file may have. Split it.")
    return page


def _markup(path: Path, encoding: str) -> str:
    markup = ""
    for block in with_short_images(read_text(path, encoding, BLOCK)):
        markup += block
        if len(markup) > MAX_HTML:
            raise UserError(f"{path} is larger than the {MAX_HTML >> 20} MB that an HTML file may take. Split it.")
    return markup


def pdf_text(path: Path) -> str:
    """Returns the text of a PDF's pages, with a blank line between them."""
    _library("pypdfium2", path)
    size = path.stat().st_size >> 20
    megabytes, seconds = PDF_MEGABYTES + PDF_MEGABYTES_PER_MB * size, PDF_SECONDS + PDF_SECONDS_PER_MB * size
    try:
        answer = _PDF_READER.call("read_within", str(path.absolute()), megabytes << 20, seconds, MAX_RECORD)
    except NoReply as ended:
        cause = f"takes more than the {megabytes:,} MB of memory that a PDF of its size may, or crashes PDFium"
        if ended.status == -signal.SIGXCPU:
            cause = f"takes more than the {seconds:,} s that a PDF of its size may"
        raise UserError(f"{path} {cause}. Remove it, or save its text, as pdftotext does.") from None
    if "problem" in answer:
        raise UserError(f"{path} {answer['problem']}.")
    return str(answer["text"])


def _library(name: str, path: Path) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):  # trafilatura's downloader, which is not used, warns of SOCKS.
            return importlib.import_module(name)
    except ImportError:
        advice = "Install the `documents` extra: pip install trafilatura pypdfium2"
        raise UserError(f"{path} needs {name}, which is not installed. {advice}") from None
