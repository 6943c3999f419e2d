"""Stores the labels that a user has confirmed. They are keyed by each video's content, and are never pruned."""

import contextlib
import math
import os
import sqlite3
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tcgl_jax.data_pipelines.datasets.name_normalization import normalize_name
from tcgl_jax.errors import UserError
from tcgl_jax.labeling.undo_log import (
    REDO_TABLE,
    STACK_COLUMNS,
    UNDO_TABLE,
    ReversibleEdit,
    get_last_step,
    revert_last_step,
)

FORMAT_VERSION = 2  # Format 1 has no `redo` table, which is added on the first write.
LABELS_FILE_NAME = "labels.sqlite"
MAX_CLASSES = 1000
MAX_NAME_LENGTH = 100
_MIN_REMAINDER_SECONDS = 0.25
_LOCK_TIMEOUT_SECONDS = 60
_TABLE_COLUMNS = {
    "classes": "id INTEGER PRIMARY KEY, name TEXT, key TEXT",
    "labels": "id INTEGER PRIMARY KEY, video TEXT, path BLOB, start REAL, end REAL, class INTEGER",
    UNDO_TABLE: STACK_COLUMNS,
    REDO_TABLE: STACK_COLUMNS,
}
_OVERLAP_CONDITION = "video = ? AND start < ? AND end > ?"  # It takes a range's digest, end and start.


class TimeRange(NamedTuple):
    """A time range of a video. The default range is the whole video.

    Attributes:
        digest: The digest of the video's content.
        path: The video's last known path, relative to the indexed directory.
        start: The start in seconds.
        end: The end in seconds.
    """

    digest: str
    path: str
    start: float = 0.0
    end: float = math.inf


class Label(NamedTuple):
    """A confirmed label.

    Attributes:
        time_range: The labeled part of a video.
        name: The class name.
    """

    time_range: TimeRange
    name: str


class StoredLabels(NamedTuple):
    """The content of a label store.

    Attributes:
        classes: The class names, oldest first, including those that have no labels.
        labels: The labels, which never overlap within a video.
    """

    classes: list[str]
    labels: list[Label]


class History(NamedTuple):
    """What undo and redo would do.

    Attributes:
        undo: A description of the change that `LabelStore.undo` would revert, or None.
        redo: A description of the change that `LabelStore.redo` would apply again, or None.
    """

    undo: str | None
    redo: str | None


def subtract_ranges(start: float, end: float, ranges: Iterable[Sequence[float]]) -> list[tuple[float, float]]:
    """Returns the parts of `start` to `end` outside the disjoint `ranges`, without remainders of 0.25 s or less."""
    overlapping_ranges = sorted((low, high) for low, high in ranges if low < end and high > start)
    if not overlapping_ranges:
        return [(start, end)]
    range_starts, range_ends = zip(*overlapping_ranges, strict=True)
    gaps = zip([start, *range_ends], [*range_starts, end], strict=True)
    return [(gap_start, gap_end) for gap_start, gap_end in gaps if gap_end - gap_start > _MIN_REMAINDER_SECONDS]


def _clean_class_name(name: str) -> str:
    """Returns `name` in NFC with single spaces. Raises `UserError` if it is empty, too long or not printable."""
    name = " ".join(unicodedata.normalize("NFC", name).split())
    has_control_or_surrogate = any(unicodedata.category(character) in ("Cc", "Cs") for character in name)
    if not 0 < len(name) <= MAX_NAME_LENGTH or has_control_or_surrogate:
        raise UserError(f"A class name must have from 1 to {MAX_NAME_LENGTH} printable characters, got {name!r:.200}.")
    return name


def _describe_labeling(labels: Sequence[tuple[TimeRange, str | None]]) -> str:
    """Returns the description of a call to `LabelStore.set_labels`, for the undo history."""
    target = f"{len(labels):,} clips"
    if len(labels) == 1:
        ((time_range, _),) = labels
        target = os.fsencode(Path(time_range.path).name).decode(errors="replace")
        if time_range.start:
            target += f" from {round(time_range.start, 1):g} s"
        if time_range.end < math.inf:
            target += f" to {round(time_range.end, 1):g} s"
    names = {name for _, name in labels}
    if len(names) != 1:
        return f"labeling {target}"
    (name,) = names
    return f"clearing {target}" if name is None else f"labeling {target} as “{_clean_class_name(name)}”"


class _LabelEdit(ReversibleEdit):
    """A reversible edit of the `classes` and `labels` tables. Classes are looked up by normalized name."""

    def find_class_id(self, name: str) -> int | None:
        key = normalize_name(_clean_class_name(name))
        row = self.connection.execute("SELECT id FROM classes WHERE key = ?", [key]).fetchone()
        return int(row[0]) if row else None

    def require_class_id(self, name: str) -> int:
        class_id = self.find_class_id(name)
        if class_id is None:
            raise UserError(f"There is no class {name!r}.")
        return class_id

    def get_or_create_class_id(self, name: str) -> int:
        class_id = self.find_class_id(name)
        if class_id is not None:
            return class_id
        (class_count,) = self.connection.execute("SELECT count(*) FROM classes").fetchone()
        if class_count >= MAX_CLASSES:
            raise UserError(f"Cannot add the class {name!r}: there may be at most {MAX_CLASSES:,} classes.")
        return self.insert_class(name)

    def insert_class(self, name: str, class_id: int | None = None) -> int:
        name = _clean_class_name(name)
        return self.insert_row("classes", name, normalize_name(name), row_id=class_id)

    def insert_label(self, time_range: TimeRange, class_id: int) -> None:
        digest, path, start, end = time_range
        self.insert_row("labels", digest, os.fsencode(path), start, end, class_id)


class LabelStore:
    """The labels of one index. Each change is on disk when its call returns, and can be undone after a restart.

    Every method raises `UserError` if a class name is invalid, or the file cannot be read or written.

    Args:
        directory: The index directory.

    Attributes:
        path: The SQLite file, which is created by the first change.
    """

    def __init__(self, directory: Path) -> None:
        self.path = directory / LABELS_FILE_NAME

    @contextlib.contextmanager
    def _open_transaction(self, is_writing: bool) -> Iterator[sqlite3.Connection]:
        try:
            location = self.path if is_writing or self.path.exists() else ":memory:"
            with contextlib.closing(sqlite3.connect(location, timeout=_LOCK_TIMEOUT_SECONDS)) as connection:
                connection.execute("PRAGMA synchronous = EXTRA")
                connection.execute("BEGIN IMMEDIATE" if is_writing else "BEGIN")
                (version,) = connection.execute("PRAGMA user_version").fetchone()
                if version > FORMAT_VERSION:
                    raise UserError(f"{self.path} was written in a newer format. Upgrade tcgl_jax to open it.")
                if version == 0 or (is_writing and version < FORMAT_VERSION):
                    for table, columns in _TABLE_COLUMNS.items():
                        connection.execute(f"CREATE TABLE IF NOT EXISTS {table} ({columns})")
                    connection.execute("CREATE INDEX IF NOT EXISTS videos ON labels (video)")
                    connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
                yield connection
                connection.commit()
        except sqlite3.Error as error:
            raise UserError(f"Cannot use the labels in {self.path}: {error}.") from error

    @contextlib.contextmanager
    def _open_edit(self, description: str) -> Iterator[_LabelEdit]:
        """Yields an edit that becomes one undo step, and clears the redo stack, if it changes anything."""
        with self._open_transaction(is_writing=True) as connection:
            edit = _LabelEdit(connection, description)
            yield edit
            if edit.has_changes:
                edit.push_step(UNDO_TABLE)
                connection.execute(f"DELETE FROM {REDO_TABLE}")

    def read_labels(self) -> StoredLabels:
        """Returns all classes and labels."""
        with self._open_transaction(is_writing=False) as connection:
            class_names = dict(connection.execute("SELECT id, name FROM classes ORDER BY id"))
            rows = connection.execute("SELECT video, path, start, end, class FROM labels ORDER BY id").fetchall()
        labels = [
            Label(TimeRange(digest, os.fsdecode(path), start, end), class_names[class_id])
            for digest, path, start, end, class_id in rows
        ]
        return StoredLabels(list(class_names.values()), labels)

    def set_labels(self, labels: Iterable[tuple[TimeRange, str | None]]) -> None:
        """Labels time ranges, as one undo step. Each label replaces any earlier label within its range.

        Args:
            labels: Pairs of a time range and a class name. A new class is created, and None clears the range.
        """
        labels = list(labels)
        with self._open_edit(_describe_labeling(labels)) as edit:
            for time_range, name in labels:
                digest, path, start, end = time_range
                old_rows = edit.delete_rows("labels", _OVERLAP_CONDITION, digest, end, start)
                for *_, old_start, old_end, old_class_id in old_rows:
                    for remainder in subtract_ranges(old_start, old_end, [(start, end)]):
                        edit.insert_label(TimeRange(digest, path, *remainder), old_class_id)
                if name is not None:
                    edit.insert_label(time_range, edit.get_or_create_class_id(name))

    def accept_suggestions(self, suggestions: Iterable[tuple[TimeRange, str]]) -> int:
        """Confirms suggestions for the seconds that have no label yet, as one undo step.

        Args:
            suggestions: Pairs of a time range and a class name. One whose class no longer exists is skipped.

        Returns:
            The number of suggestions that added a label.
        """
        accepted_labels = []
        with self._open_edit(description="") as edit:
            for (digest, path, start, end), name in suggestions:
                query = f"SELECT start, end FROM labels WHERE {_OVERLAP_CONDITION}"
                gaps = subtract_ranges(start, end, edit.connection.execute(query, (digest, end, start)))
                class_id = edit.find_class_id(name) if gaps else None
                if class_id is None:
                    continue
                new_ranges = [TimeRange(digest, path, *gap) for gap in gaps]
                for time_range in new_ranges:
                    edit.insert_label(time_range, class_id)
                accepted_labels.append((new_ranges[0]._replace(end=new_ranges[-1].end), name))
            edit.description = _describe_labeling(accepted_labels)
        return len(accepted_labels)

    def add_class(self, name: str) -> None:
        """Adds a class without labels, unless it exists."""
        with self._open_edit(f"adding the class “{_clean_class_name(name)}”") as edit:
            edit.get_or_create_class_id(name)

    def rename_class(self, name: str, new_name: str) -> None:
        """Renames the class `name`, or merges it into the class `new_name` if that exists."""
        with self._open_edit(f"renaming “{_clean_class_name(name)}” to “{_clean_class_name(new_name)}”") as edit:
            class_id = edit.require_class_id(name)
            edit.delete_rows("classes", "id = ?", class_id)
            target_class_id = edit.find_class_id(new_name)
            if target_class_id is None:
                edit.insert_class(new_name, class_id)
            else:
                for _, digest, path, start, end, _ in edit.delete_rows("labels", "class = ?", class_id):
                    edit.insert_row("labels", digest, path, start, end, target_class_id)

    def remove_class(self, name: str) -> None:
        """Removes the class `name` and its labels."""
        with self._open_edit(f"removing the class “{_clean_class_name(name)}”") as edit:
            class_id = edit.require_class_id(name)
            edit.delete_rows("labels", "class = ?", class_id)
            edit.delete_rows("classes", "id = ?", class_id)

    def read_history(self) -> History:
        """Returns descriptions of what `undo` and `redo` would do."""
        with self._open_transaction(is_writing=False) as connection:
            undo_step = get_last_step(connection, UNDO_TABLE)
            redo_step = get_last_step(connection, REDO_TABLE)
        return History(undo_step.description if undo_step else None, redo_step.description if redo_step else None)

    def undo(self) -> str | None:
        """Reverts the latest change and returns its description, or None if there is none."""
        with self._open_transaction(is_writing=True) as connection:
            return revert_last_step(connection, UNDO_TABLE, REDO_TABLE)

    def redo(self) -> str | None:
        """Applies the last undone change again and returns its description, or None. A new change discards it."""
        with self._open_transaction(is_writing=True) as connection:
            return revert_last_step(connection, REDO_TABLE, UNDO_TABLE)
