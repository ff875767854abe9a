"""Extracts the text of PDFs. Only a child process imports this: nothing else bounds PDFium's memory and time."""

import math
import re
import resource
import time
from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import Any

import pypdfium2 as pdfium

from megatron_alive.base.child import set_limit

# PDFium joins a word that a line's end divides, and leaves one of these where the hyphen was.
DIVIDED_WORD = re.compile("[\x02\ufffe]")
SAMPLED_CHARACTERS = 64


def read_within(name: str, memory_bytes: int, seconds: int, max_characters: int) -> dict[str, str]:
    """Returns the text of the pages, with a blank line between them, or else the problem."""
    set_limit(resource.RLIMIT_AS, memory_bytes)
    set_limit(resource.RLIMIT_CPU, math.ceil(time.process_time()) + seconds)
    path, pages, characters = Path(name), [], 0
    try:
        with path.open("rb") as file, closing(pdfium.PdfDocument(file)) as pdf:
            for page in pdf:
                with closing(page):
                    lines = DIVIDED_WORD.sub("", page_text(page)).splitlines()
                pages.append("\n".join(line.rstrip() for line in lines if line.strip()))
                characters += len(pages[-1])
                if characters > max_characters:
                    return {"problem": f"has more than the {max_characters >> 20} MB of text that a PDF may. Split it"}
    except OSError as error:
        return {"problem": f"cannot be read: {error.strerror}"}
    except pdfium.PdfiumError as error:
        if error.err_code in (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY):
            return {"problem": "is encrypted. Save a copy without the password, as qpdf --decrypt does"}
        problem = "is empty" if path.stat().st_size == 0 else "is damaged, has no pages, or is no PDF"
        return {"problem": f"{problem}. Replace or remove it"}
    if not characters:
        return {"problem": "has no text: its pages are scanned or blank. OCR, as by ocrmypdf, gives a scan text"}
    return {"text": "\n\n".join(filter(None, pages))}


def page_text(page: Any) -> str:
    """Returns the text that lies within the page's edges."""
    text = page.get_textpage()
    if (rotation := upright_rotation(text)) != page.get_rotation():
        text.close()
        page.set_rotation(rotation)  # PDFium orders the lines as they are displayed, and reverses those on their side.
        text = page.get_textpage()
    # `get_text_bounded` would do the rest, but it joins the short lines of text that is stored turned.
    edges = page.get_bbox()
    if all(overlaps(text.get_rect(number), edges) for number in range(text.count_rects())):
        return str(text.get_text_range())
    characters = [chr(pdfium.raw.FPDFText_GetUnicode(text, number)) for number in range(text.count_chars())]
    shown = [
        character
        for number, character in enumerate(characters)
        if character.isspace() or overlaps(text.get_charbox(number), edges)
    ]
    return "".join(shown).encode("utf-16", "surrogatepass").decode("utf-16", "ignore")


def upright_rotation(text: Any) -> int:
    """Returns the rotation of the page, in degrees, at which most of its characters stand upright."""
    count = text.count_chars()
    sample = range(0, count, max(1, count // SAMPLED_CHARACTERS))
    drawn = [number for number in sample if not pdfium.raw.FPDFText_IsGenerated(text, number)]
    turns = Counter(-round(math.degrees(pdfium.raw.FPDFText_GetCharAngle(text, number)) / 90) % 4 for number in drawn)
    return 90 * max(range(4), key=lambda turn: turns[turn])


def overlaps(box: tuple[float, ...], edges: tuple[float, ...]) -> bool:
    left, bottom, right, top = box
    return left <= edges[2] and right >= edges[0] and bottom <= edges[3] and top >= edges[1]
