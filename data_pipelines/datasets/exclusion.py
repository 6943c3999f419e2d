"""Exclusion of paths from a directory scan: hidden files, trash and snapshot directories, and the user's patterns."""

import fnmatch
import posixpath
import re
import unicodedata
from collections.abc import Iterable, Sequence

from tcgl_jax.errors import UserError

# Glob patterns: a comma-separated string, or an iterable of such strings.
Patterns = str | Iterable[str]

# "Trash" and "Recycled" could be classes, so names without a marker character must match in letter case too.
_SYSTEM_NAME_PATTERN = re.compile(
    r"(?i:\.|__MACOSX|lost\+found|\$RECYCLE\.BIN|System Volume Information|@eaDir|@__thumb|@Recently-Snapshot)"
    r"|(?i:[#@]recycle|[#~]snapshot|@sharesnap|@tmp|Network Trash Folder|Temporary Items|found\.\d{3})\Z"
    r"|RECYCLE[RD]\Z"
)


def _fold_case(text: str) -> str:
    return unicodedata.normalize("NFC", text).casefold()


def parse_patterns(patterns: Patterns) -> list[str]:
    """Returns `patterns` as a list of single glob patterns. Raises `UserError` if one is not a string."""
    texts = list(patterns) if isinstance(patterns, Iterable) and not isinstance(patterns, str) else [patterns]
    if not all(isinstance(text, str) for text in texts):
        raise UserError(f"exclude must be a glob pattern or a list of glob patterns, got {patterns!r}.")
    return [pattern.strip() for pattern in ",".join(texts).split(",") if pattern.strip()]


def is_system_name(name: str) -> bool:
    """Returns whether `name` is hidden, or is a trash, snapshot or metadata directory of an OS or a NAS."""
    return bool(_SYSTEM_NAME_PATTERN.match(name))


def matches_pattern(parts: Sequence[str], pattern: str) -> bool:
    """Returns whether a path matches a glob pattern, ignoring letter case.

    Args:
        parts: The components of the path, relative to the scanned directory.
        pattern: If it has no slash, or only a trailing one, it is compared with the last component. Otherwise it is
            compared with the whole path, and its `*` also matches slashes.
    """
    pattern = _fold_case(pattern).replace("\\", "/").rstrip("/")
    if "/" in pattern:
        path = _fold_case("/" + "/".join(parts))
        pattern = posixpath.normpath(pattern).lstrip("/")
        pattern = pattern if pattern.startswith("**/") else f"/{pattern}"
    else:
        path = _fold_case(parts[-1])
    return path == pattern or fnmatch.fnmatchcase(path, pattern)


def is_excluded(path: str, exclude: Patterns = ()) -> bool:
    """Returns whether a scan with `exclude` skips the relative `path`, or one of its parent directories."""
    parts = [part for part in path.split("/") if part not in ("", ".", "..")]
    patterns = parse_patterns(exclude)
    for length, name in enumerate(parts, start=1):
        if is_system_name(name) or any(matches_pattern(parts[:length], pattern) for pattern in patterns):
            return True
    return False
