"""Reads the words in a formula: those that scale a number, name its unit, or are the answer themselves.

math-verify drops the words after a number, and takes other words for products of their letters.
"""

from decimal import Decimal

import regex

_SCALES = {
    "dozen": 12, "hundred": 100, "thousand": 10**3, "lakh": 10**5, "million": 10**6, "crore": 10**7,
    "billion": 10**9, "trillion": 10**12, "quadrillion": 10**15, "万": 10**4, "亿": 10**8,
}  # fmt: skip
_SCALE = rf"(?i:(?P<scale>{'|'.join(_SCALES)})s?(?![a-z]|-[a-z]))"
_TEXT = r"\\(?:text[a-z]*+|math(?:rm|it|bf)|mbox) ?\{"
_GAP = r"(?:[ ~]|\\[ ,;:!])*+"
_SCALED = regex.compile(
    rf"(?<![\d.,/^_]|\^\{{-?)(?P<number>\d{{1,20}}+(?:,\d{{3}}){{0,6}}+(?:\.\d{{1,20}}+)?)"
    rf"{_GAP}(?P<text>{_TEXT})?{_GAP}{_SCALE}(?(text)(?P<closed> *+\}})?)"
)
# A formula that has one of these words is not the formula without it.
_CHANGES_VALUE = regex.compile(
    rf"(?i)(?<![a-z\\])(?:{_SCALE}|(?:not|no|never|except|negative|minus|plus|than|least|most|over|under|above|below"
    r"|half|halves|thirds?|quarter|(?:four|fif|six|seven|eigh|nin|ten|hundred|thousand|million)ths?|twice|double"
    r"|triple|factorial|root|pi|(?<=\d ?)(?:squared|cubed))(?![a-z]))"
)
# Each line spells one unit in several ways.
_SPELLINGS = """
    mm millimeter millimetre
    cm centimeter centimetre
    m meter metre
    km kilometer kilometre
    in inch inche
    ft foot feet
    yd yard
    mi mile
    mg milligram
    g gram gm
    kg kilogram
    lb pound
    oz ounce
    ml milliliter millilitre
    l liter litre
    gal gallon
    s sec second
    min minute
    h hr hour
    yr year
    sq square squared
    cu cubic cubed
    deg degree
    rad radian
    c celsius
    f fahrenheit
    k kelvin
    n newton
    j joule
    w watt
    v volt
    hz hertz
    usd dollar
    am
    pm
    bc bce
    ad ce
"""
_UNITS = {spelling: line.split()[0] for line in _SPELLINGS.splitlines() for spelling in line.split()}
_AS_WORDS = (
    (r"\\(?:begin|end)\{\w++\}", " "),
    (r"\^\{?\\circ\}?|°", " degree "),
    (r"\\\$", " dollar "),
    (r"(?<=\p{L}{2}\}?|\p{L}\})\^\{?2\}?", " square "),
    (r"(?<=\p{L}{2}\}?|\p{L}\})\^\{?3\}?", " cubic "),
    (r"\bmph\b", " mile hour "),
    (r"\b([ap])\.m\b", r"\1m"),
)
_NO_WORDS = frozenset(
    ["and", "or", "per", "the", "sqrt", "sin", "cos", "tan", "cot", "csc", "log", "exp", "mod", "base", "percent"]
)
_WORDS = regex.compile(rf"{_TEXT}(?P<text>[^{{}}]*+)\}}|\\[a-zA-Z]++|(?P<bare>\p{{L}}++)")
_IN_A_PRODUCT = regex.compile(r"(?<=[\d})]|[-+*/=^_(] ?|\\[a-z]+[ {])|\p{L}++(?: ?[-+*/=^_]|[(\\])")
_NUMBER_AND_UNIT = regex.compile(rf"(?:\\[a-zA-Z]++|\P{{L}})*?[\d}})]{_GAP}(?P<unit>[a-z]++)(?:\^\{{?\d\}}?)?")
_ENDS_IN_A_VARIABLE = regex.compile(r"(?<![\\\p{L}])\p{L}{1,2}\s*$")
_TEXT_AFTER_A_VALUE = regex.compile(rf"(?<=\S\s*){_TEXT}(?! *(?:and|or) *\}})")
_NAME = regex.compile(r"(?<![\\\p{L}])\p{Lu}[\p{Lu}\d]++")


def with_scales(text: str) -> str:
    """Writes out each number that a word multiplies, such as 2.5 million."""

    def product(found: regex.Match[str]) -> str:
        value = Decimal(found["number"].replace(",", "")) * _SCALES[found["scale"].lower()]
        return format(value.normalize(), "f") + ("" if found["closed"] else found["text"] or "")

    return _SCALED.sub(product, _SCALED.sub(product, text))  # twice, for 3 hundred thousand


def may_end_in_a_unit(formula: str) -> bool:
    """Tells 5 cm, whose last letters can be left out, from 5t and a + 2b."""
    return not _ENDS_IN_A_VARIABLE.search(formula) or bool(_bare_unit(formula))


def words_disagree(answer: str, reference: str) -> bool:
    """Tells whether the words alone set two formulas apart. Either may leave out a unit, but not name another."""
    given, wanted = _words(answer), _words(reference)
    if not (_is_within(given, wanted) or _is_within(wanted, given)):
        return True
    if _value_words(answer) != _value_words(reference) or _is_reordered(answer, reference):
        return True
    # What follows the first unit is dropped with it, as the 20 of "3 hours 20 minutes".
    return any(map(_has_several_units, (answer, reference))) and _digits(answer) != _digits(reference)


def _bare_unit(formula: str) -> str:
    found = _NUMBER_AND_UNIT.fullmatch(formula.strip(" $"))
    unit = found["unit"] if found else ""
    # Any other single letter is a variable more often than not.
    return unit if _singular(unit) in _UNITS and (len(unit) > 1 or unit in "mglsh") else ""


def _singular(word: str) -> str:
    return word if word in _UNITS else regex.sub(r"(?<=\w\w)s$", "", word)


def _words(formula: str) -> list[str]:
    """Returns the words in their order, with one spelling for each unit. Variables and commands are no words."""
    unit = _bare_unit(formula)
    for pattern, word in _AS_WORDS:
        formula = regex.sub(pattern, word, formula)
    words = []
    for found in _WORDS.finditer(formula):
        if found["text"]:
            words += regex.findall(r"\p{L}++", found["text"])
        elif (bare := found["bare"]) and (
            bare == unit or (len(bare) > 2 and not _IN_A_PRODUCT.match(formula, found.start()))
        ):
            words.append(bare)
    singulars = (_singular(word.casefold()) for word in words if word.casefold() not in _NO_WORDS)
    spelled = [_UNITS.get(word, word) for word in singulars]
    # These stand before or after what they qualify.
    return sorted(spelled, key=lambda word: word not in ("sq", "cu", "usd", "deg"))


def _is_within(some: list[str], more: list[str]) -> bool:
    remaining = iter(more)
    return all(word in remaining for word in some)


def _unstyled(formula: str) -> str:
    return " ".join(regex.sub(rf"{_TEXT}|\\[ ,;:!()]|[}}$~]", " ", formula).split())


def _value_words(formula: str) -> list[str]:
    return [_singular(found[0].casefold()) for found in _CHANGES_VALUE.finditer(_unstyled(formula))]


def _is_reordered(answer: str, reference: str) -> bool:
    """Tells whether a name in capitals, or a whole answer in letters, is the other's letters in another order."""
    if any(regex.search(r"[=+*/^]|\\[dt]?frac|\\cdot|\\sqrt", formula) for formula in (answer, reference)):
        return False  # In an expression, as in V = IR, capitals are factors.
    given, wanted = set(_NAME.findall(answer)), set(_NAME.findall(reference))
    pairs = [(first, second) for first in given - wanted for second in wanted - given]
    first, second = (_unstyled(formula).replace(" ", "") for formula in (answer, reference))
    is_product = regex.fullmatch(r"[a-z]{2}(?<![eiou].?)", second) is not None  # such as xy, but not "no"
    if second.isalpha() and not is_product:
        pairs.append((first.casefold(), second.casefold()))
    return any(first != second and sorted(first) == sorted(second) for first, second in pairs)


def _has_several_units(formula: str) -> bool:
    text = _TEXT_AFTER_A_VALUE.search(formula)
    return text is not None and bool(_digits(formula[: text.start()])) and bool(_digits(formula[text.end() :]))


def _digits(formula: str) -> list[str]:
    return regex.findall(r"(?<![\d^]|\^\{?-?)\d++", formula)
