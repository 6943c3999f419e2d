"""Resolution of listed paths to scanned files, under one prefix rule for the whole annotation file.

Listed paths may have leading directories that the scanned paths lack, or the reverse. If each row chose its own prefix,
a listed file that is missing would resolve to an unrelated file of the same name.
"""

import collections
import logging
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from tcgl_jax.data_pipelines.datasets.catalog import SPLIT_NAMES, CatalogEntry
from tcgl_jax.data_pipelines.datasets.name_normalization import normalize_name
from tcgl_jax.data_pipelines.video.extensions import is_video_name
from tcgl_jax.errors import UserError

_log = logging.getLogger(__name__)

_ABSOLUTE_PATH_PATTERN = re.compile(r"([a-zA-Z]:)?[/\\]")
_SPLIT_WILDCARD = "/"  # No path component can equal it.

# The normalized components of a path, without a video extension.
_PathParts = tuple[str, ...]
# Maps each listed path to the scanned files that it could refer to.
_Matches = dict[str, list[CatalogEntry]]


class _PrefixRule(NamedTuple):
    """A transformation from listed paths to scanned paths.

    Attributes:
        prefix: The leading directories in which the two differ.
        removes_prefix: Whether to remove `prefix` from a listed path, rather than to prepend it.
    """

    prefix: _PathParts
    removes_prefix: bool


_IDENTITY_RULE = _PrefixRule((), removes_prefix=False)


def _remove_extension(name: str) -> str:
    """Removes a video extension, because videos are often converted to another format after they are annotated."""
    return name.rpartition(".")[0] if is_video_name(name) else name


def _normalize_path(path: str) -> str:
    return posixpath.normpath(path.replace("\\", "/"))


def _split_path(path: str) -> _PathParts:
    return tuple(normalize_name(_remove_extension(_normalize_path(path))).split("/"))


def _create_rule(prefix: _PathParts, removes_prefix: bool) -> _PrefixRule:
    """Creates a rule in which split directories are wildcards, so that `train/` and `test/` count as one prefix."""
    return _PrefixRule(tuple(_SPLIT_WILDCARD if part in SPLIT_NAMES else part for part in prefix), removes_prefix)


def _filter_by_suffix(name: str, files: list[CatalogEntry], transform: Callable[[str], str]) -> list[CatalogEntry]:
    """Returns the files whose path ends with `name`, or the reverse, after `transform` is applied to both."""
    listed_path = transform(f"/{_normalize_path(name)}")
    matching_files = []
    for file in files:
        scanned_path = transform(f"/{_normalize_path(file.path)}")
        if scanned_path.endswith(listed_path) or listed_path.endswith(scanned_path):
            matching_files.append(file)
    return matching_files


def prefer_exact_spelling(name: str, files: list[CatalogEntry]) -> list[CatalogEntry]:
    """Narrows `files` to those that match the listed `name` exactly, in letter case, or in extension, if any do."""
    if len(files) > 1:
        files = [file for file in files if file.path == posixpath.normpath(name)] or files
    if len(files) > 1:
        files = _filter_by_suffix(name, files, _remove_extension) or files
        files = _filter_by_suffix(name, files, str) or files
    return files


def create_ambiguity_error(name: str, first: CatalogEntry, second: CatalogEntry) -> UserError:
    """Returns the error for a listed path `name` that matches both the files `first` and `second`."""
    return UserError(
        f"The listed {name} could be {first.path} or {second.path}. List its full path, or skip one with data.exclude."
    )


def _create_conflict_error(first_matches: _Matches, second_matches: _Matches) -> UserError:
    """Returns the error for two prefix rules that are both plausible."""
    for name in first_matches:
        if name in second_matches:
            return create_ambiguity_error(name, first_matches[name][0], second_matches[name][0])
    examples = []
    for matches in (first_matches, second_matches):
        name, files = next(iter(matches.items()))
        examples.append(f"{name} could be {files[0].path}")
    return UserError(
        f"The listed paths do not share one prefix: {', but '.join(examples)}. List each path relative to data.path."
    )


def _merge_by_file_name(matches_by_rule: dict[_PrefixRule, _Matches], rules: Iterable[_PrefixRule]) -> _Matches:
    """Merges those matches of `rules` in which the listed or the scanned path is only a file name."""
    merged_matches: _Matches = collections.defaultdict(list)
    for rule in rules:
        for name, files in matches_by_rule[rule].items():
            shorter_path = files[0].path if rule.removes_prefix else name
            if len(_split_path(shorter_path)) == 1:
                merged_matches[name] += files
    return dict(merged_matches)


def _select_matches(matches_by_rule: dict[_PrefixRule, _Matches], root_name: str) -> _Matches:
    """Returns the matches of the rule that resolves the most paths. Raises `UserError` if that choice is ambiguous."""
    if not matches_by_rule:
        return {}

    def get_rank(rule: _PrefixRule) -> tuple[int, int]:
        return -len(matches_by_rule[rule]), len(rule.prefix)

    rules = sorted(matches_by_rule, key=get_rank)
    has_exact_matches = _IDENTITY_RULE in matches_by_rule
    if not has_exact_matches:
        # A listed prefix that ends with the scanned directory's name is the most reliable evidence.
        for rule in rules:
            if rule.removes_prefix and rule.prefix[-1] == root_name:
                return matches_by_rule[rule]
    best_rule, *other_rules = rules
    best_matches = matches_by_rule[best_rule]
    shorter_rules = [rule for rule in other_rules if len(rule.prefix) < len(best_rule.prefix)]
    if not has_exact_matches and not (best_rule.removes_prefix and shorter_rules):
        # One side may have only file names, which the other distributes over sibling directories such as classes.
        same_direction_rules = [rule for rule in rules if rule.removes_prefix == best_rule.removes_prefix]
        sibling_rules = [rule for rule in same_direction_rules if len(rule.prefix) == len(best_rule.prefix)]
        if len(_merge_by_file_name(matches_by_rule, sibling_rules)) > len(best_matches):
            return _merge_by_file_name(matches_by_rule, same_direction_rules)
    tied_rules = [rule for rule in other_rules if get_rank(rule) == get_rank(best_rule)]
    if conflicting_rules := shorter_rules + tied_rules:
        raise _create_conflict_error(best_matches, matches_by_rule[conflicting_rules[0]])
    return best_matches


def _check_distinct_files(matches: _Matches) -> None:
    """Raises `UserError` if two different listed paths resolve to the same file."""
    names_by_path: dict[str, str] = {}
    for name, files in matches.items():
        other_name = names_by_path.setdefault(files[0].path, name)
        if other_name != name and _split_path(other_name) != _split_path(name):
            raise UserError(
                f"The listed {other_name} and {name} could both be {files[0].path}. Check data.path, or list each path "
                "relative to it."
            )


class PathResolver:
    """Looks up scanned files by a listed path, ignoring letter case, slash direction and the video extension.

    Args:
        files: The scanned files.
        root_name: The name of the scanned directory, if it is known.
    """

    def __init__(self, files: Iterable[CatalogEntry], root_name: str = "") -> None:
        self._root_name = normalize_name(root_name)
        self._files_by_path = collections.defaultdict[_PathParts, list[CatalogEntry]](list)
        # Maps each trailing part of a path to the (remaining prefix, file) pairs that have it.
        self._files_by_suffix = collections.defaultdict[_PathParts, list[tuple[_PathParts, CatalogEntry]]](list)
        for file in files:
            parts = _split_path(file.path)
            self._files_by_path[parts].append(file)
            for index in range(len(parts)):
                self._files_by_suffix[parts[index:]].append((parts[:index], file))

    def _find_candidates(self, name: str) -> Iterator[tuple[_PrefixRule, CatalogEntry]]:
        """Yields each file that the listed `name` could refer to, after the rule under which it would."""
        parts = _split_path(name)
        for prefix, file in self._files_by_suffix.get(parts, ()):
            yield _create_rule(prefix, removes_prefix=False), file
        for index in range(1, len(parts)):
            for file in self._files_by_path.get(parts[index:], ()):
                yield _create_rule(parts[:index], removes_prefix=True), file

    def _is_reliable_rule(self, rule: _PrefixRule, matches: _Matches) -> bool:
        """Returns whether there is more evidence for `rule` than equal file names."""
        return (
            not rule.removes_prefix
            or rule.prefix[-1] == self._root_name
            or any("/" in files[0].path for files in matches.values())
        )

    def find_copies(self, name: str) -> list[CatalogEntry]:
        """Returns the files, in any directory, whose path ends with `name`."""
        return [file for _, file in self._files_by_suffix.get(_split_path(name), ())]

    def find_closest_matches(self, name: str) -> list[CatalogEntry]:
        """Returns the best matches under any prefix. Use it only if the file name in `name` identifies the video."""
        candidates = [file for _, file in self._find_candidates(name)]
        return self._files_by_path.get(_split_path(name)) or self.find_copies(name) or candidates[:1]

    def resolve_paths(self, names: Iterable[str]) -> _Matches:
        """Resolves listed paths, under one prefix rule for the relative paths and one for the absolute paths.

        Args:
            names: The listed paths.

        Returns:
            The matching files of each path that has any.

        Raises:
            UserError: If the prefix is ambiguous, or if two paths resolve to the same file.
        """
        relative_by_rule: dict[_PrefixRule, _Matches] = {}
        absolute_by_rule: dict[_PrefixRule, _Matches] = {}
        first_candidates: dict[str, CatalogEntry] = {}
        for name in dict.fromkeys(names):
            matches_by_rule = absolute_by_rule if _ABSOLUTE_PATH_PATTERN.match(name) else relative_by_rule
            for rule, file in self._find_candidates(name):
                matches_by_rule.setdefault(rule, {}).setdefault(name, []).append(file)
                first_candidates.setdefault(name, file)

        relative_matches = _select_matches(relative_by_rule, self._root_name)
        if relative_matches:  # A second rule in the same file needs stronger evidence.
            absolute_by_rule = {
                rule: matches for rule, matches in absolute_by_rule.items() if self._is_reliable_rule(rule, matches)
            }
        absolute_matches = _select_matches(absolute_by_rule, self._root_name)
        _check_distinct_files(relative_matches)
        _check_distinct_files(absolute_matches)
        all_matches = relative_matches | absolute_matches
        if rejected_names := [name for name in first_candidates if name not in all_matches]:
            _log.warning(
                "%d listed videos count as missing although a file elsewhere has their name: for example, %r is not "
                "matched to %r, because the other listed paths have a different prefix.",
                len(rejected_names),
                rejected_names[0],
                first_candidates[rejected_names[0]].path,
            )
        return all_matches
