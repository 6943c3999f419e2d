"""Reversible escaping of CSV cells, so that a spreadsheet runs no formula and `data.splits` reads the same values."""

import os
import re
import urllib.parse

_FORMULA_PATTERN = re.compile(r"\s*[=+\-@]")
# Text that already starts with apostrophes gets one more, so that unescaping can always remove exactly one.
_QUOTED_FORMULA_PATTERN = re.compile(f"'*{_FORMULA_PATTERN.pattern}")
_FILE_URI_SCHEME = "file:"
# Undecodable bytes (surrogate escapes), control characters, whitespace that a reader strips, and the scheme itself.
_UNSAFE_PATH_PATTERN = re.compile(rf"[\udc80-\udcff\x00-\x1f\x7f-\x9f]|\A\s|\s\Z|\A{_FILE_URI_SCHEME}")


def escape_text(text: str) -> str:
    """Prefixes an apostrophe if a spreadsheet would evaluate `text` as a formula."""
    return f"'{text}" if _QUOTED_FORMULA_PATTERN.match(text) else text


def unescape_text(cell: str) -> str:
    """Returns the original text of a `cell` that `escape_text` wrote."""
    return cell.removeprefix("'") if _QUOTED_FORMULA_PATTERN.match(cell) else cell


def escape_path(path: str) -> str:
    """Percent-encodes `path` as a `file:` URI if a UTF-8 cell cannot hold it, or prefixes `./` if it is a formula."""
    if _UNSAFE_PATH_PATTERN.search(path):
        return _FILE_URI_SCHEME + urllib.parse.quote(os.fsencode(path))
    return f"./{path}" if _FORMULA_PATTERN.match(path) else path


def unescape_path(cell: str) -> str:
    """Returns the original path of a `cell` that `escape_path` wrote. A `./` prefix is harmless, and is kept."""
    if cell.startswith(_FILE_URI_SCHEME):
        return os.fsdecode(urllib.parse.unquote_to_bytes(cell.removeprefix(_FILE_URI_SCHEME)))
    return cell
