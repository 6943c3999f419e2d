"""Comparison of names that differ only in letter case, whitespace or Unicode normalization."""

import functools
import re
import unicodedata
from collections.abc import Iterable

# Unicode's full-width forms are the printable ASCII characters at this offset.
_FULL_WIDTH_OFFSET = 0xFEE0
_FULL_WIDTH_TO_ASCII = {code + _FULL_WIDTH_OFFSET: code for code in range(ord("!"), ord("~") + 1)}
# `.0` after an integer, as a spreadsheet or pandas writes it, or a period after a word.
_LABEL_SUFFIX_PATTERN = re.compile(r"(?P<integer>\A\d+)[.,]0+\Z|(?<=[^\W\d])\.\Z")


def normalize_name(text: str) -> str:
    """Returns `text` in NFC, case-folded and with single spaces. Archives, file systems and users vary in all three."""
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())


@functools.lru_cache(maxsize=4096)
def normalize_label(label: str) -> str:
    """Applies `normalize_name`, and also maps `jump.` to `jump`, `1.0` to `1`, and full-width characters to ASCII."""
    return _LABEL_SUFFIX_PATTERN.sub(r"\g<integer>", normalize_name(label.translate(_FULL_WIDTH_TO_ASCII)))


def unify_spellings(names: Iterable[str]) -> dict[str, str]:
    """Maps each of `names` to the first one with the same `normalize_name`, preferring names that are in NFC."""
    first_spellings: dict[str, str] = {}
    distinct_names = sorted(dict.fromkeys(names), key=lambda name: not unicodedata.is_normalized("NFC", name))
    return {name: first_spellings.setdefault(normalize_name(name), name) for name in distinct_names}
