"""Writes a web page's formulas, exponents and indices as TeX, and its dates as text, in the place of their markup."""

import re
from typing import Any

Element = Any  # of lxml.html

# These hold one formula in several forms, for the eye and for screen readers: MediaWiki's, KaTeX's and MathJax's.
_FORMULA_CLASSES = {
    "span.mwe-math-element", "div.mwe-math-element", "span.katex", "mjx-container.MathJax", "span.MathJax",
    "span.MathJax_CHTML", "span.MathJax_SVG",
}  # fmt: skip
# An image of one of these classes, or directly in an element of one, has TeX as its description.
_TEX_IMAGE_CLASS = re.compile(r"(?i)(?<![a-z])(math|latex|latexcenter|tex|equation|formula)(?![a-z])")
_RAISED = re.compile(r"vertical-align:\s*(sup|sub)")
_DELIMITED = re.compile(r"\$.+\$|\\\(.+\\\)|\\\[.+\\\]", re.DOTALL)
# What each element of MathML makes of its children. Any other element joins them.
_MATHML = {
    "msup": "{0}^{{{1}}}",
    "msub": "{0}_{{{1}}}",
    "msubsup": "{0}_{{{1}}}^{{{2}}}",
    "mover": "\\overset{{{1}}}{{{0}}}",
    "munder": "\\underset{{{1}}}{{{0}}}",
    "munderover": "{0}_{{{1}}}^{{{2}}}",
    "mfrac": "\\frac{{{0}}}{{{1}}}",
    "mroot": "\\sqrt[{1}]{{{0}}}",
}
_SPELLED = "spelled-out"  # the tag of an element that has been replaced, until it is merged with the text around it
_INVISIBLE_OPERATORS = dict.fromkeys(range(0x2061, 0x2065), " ")


def spell_out_formulas(page: Element) -> None:
    """Changes the page, so that its formulas are plain text."""
    from lxml import etree

    # MathJax 2 leaves each formula's source in a script, after the forms that it has drawn.
    for script in page.xpath("//script[starts-with(@type, 'math/')]"):
        while (drawn := script.getprevious()) is not None and "MathJax" in drawn.get("class", ""):
            if (drawn.tail or "").strip():
                break
            drawn.drop_tree()
        source = script.text or ""
        if script.get("type").startswith("math/mml"):
            source = _tex(_parsed(source))
        _replace(script, _delimited(source, "display" in script.get("type")))
    for formula in list(page.iter("math", "m:math", "mml:math")):
        _replace(_whole(formula), _delimited(_tex(formula), formula.get("display") == "block"))
    for image in page.xpath("//img[@alt]"):
        source, classes = image.get("alt").strip(), " ".join(image.xpath("@class | ../@class"))
        if _DELIMITED.fullmatch(source):
            _replace(image, source)
        elif source and _TEX_IMAGE_CLASS.search(classes):
            _replace(_whole(image), _delimited(source, is_block=False))
    for element in page.xpath("//span[contains(@style, 'vertical-align')]"):  # as word processors write them
        if raised := _RAISED.search(element.get("style")):
            element.tag = raised[1]
    for element in reversed(list(page.iter("sup", "sub"))):  # The inner ones come first.
        text = element.text_content()
        if text.strip() and not _is_ordinal_ending(element):
            mark = "^" if element.tag == "sup" else "_"
            _replace(element, f"{mark}{{{text.strip()}}}{' ' if text[-1].isspace() else ''}")
    etree.strip_tags(page, _SPELLED, "time")  # trafilatura would drop a `time` with its date.


def _is_ordinal_ending(element: Element) -> bool:
    previous = element.getprevious()
    before = element.getparent().text if previous is None else previous.tail
    return element.text_content() in ("st", "nd", "rd", "th") and (before or "")[-1:].isdigit()


def _parsed(markup: str) -> Element:
    from lxml import html

    return html.fragment_fromstring(markup, create_parent="math")


def _whole(form: Element) -> Element:
    """Returns the element that holds all the forms of the formula of which this is one."""
    for ancestor in form.iterancestors():
        if _FORMULA_CLASSES.intersection(f"{ancestor.tag}.{name}" for name in ancestor.get("class", "").split()):
            return ancestor
    return form


def _delimited(tex: str, is_block: bool) -> str:
    if not (tex := " ".join(tex.split())):
        return ""
    return f" \\[{tex}\\] " if is_block else f"\\({tex}\\)"


def _replace(element: Element, text: str) -> None:
    element.clear(keep_tail=True)
    element.tag, element.text = _SPELLED, text


def _tex(formula: Element) -> str:
    """Returns the TeX that a formula of MathML came from, or else a translation of it."""
    sources = formula.xpath(".//annotation[contains(translate(@encoding, 'TEX', 'tex'), 'tex')]/text()")
    return "".join(sources[:1]).strip() or formula.get("alttext") or _translated(formula)


def _translated(element: Element) -> str:
    children = [child for child in element if isinstance(child.tag, str)]
    name = element.tag.rpartition(":")[2]
    if name in ("annotation", "annotation-xml", "mphantom"):
        return ""
    if not children:
        text = (element.text or "").translate(_INVISIBLE_OPERATORS)
        return f"\\text{{{text}}}" if name == "mtext" else text.strip()
    parts = [_translated(child) for child in children]
    if name == "mfrac" and re.fullmatch(r"0[a-z]*", element.get("linethickness", "")):
        return "{" + " \\atop ".join(parts) + "}"
    if name in _MATHML:
        if name.startswith("msu") and len(children[0]):
            parts[0] = f"{{{parts[0]}}}"
        return _MATHML[name].format(*parts, "", "")
    if name == "msqrt":
        return f"\\sqrt{{{' '.join(parts)}}}"
    if name == "mfenced":
        separator = element.get("separators", ",").strip()[:1]
        return element.get("open", "(") + f"{separator} ".join(parts) + element.get("close", ")")
    if name == "mtable":
        return "\\begin{matrix} " + " \\\\ ".join(parts) + " \\end{matrix}"
    if name in ("mtr", "mlabeledtr"):
        return " & ".join(parts)
    if name == "mmultiscripts":
        return _with_scripts(parts, [child.tag.rpartition(":")[2] for child in children])
    return " ".join(filter(None, parts))


def _with_scripts(parts: list[str], names: list[str]) -> str:
    """After the base come pairs of an index and an exponent, and after `mprescripts` those that stand before it."""

    def scripts(pairs: list[str]) -> str:
        return "".join(f"{'_^'[number % 2]}{{{part}}}" for number, part in enumerate(pairs) if part)

    if "mprescripts" not in names:
        return parts[0] + scripts(parts[1:])
    middle = names.index("mprescripts")
    return "{}" + scripts(parts[middle + 1 :]) + parts[0] + scripts(parts[1:middle])
