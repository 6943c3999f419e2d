import math
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tcgl_jax import UserError
from tcgl_jax.labeling.label_store import History, Label, LabelStore, StoredLabels, TimeRange
from tests.support import FIXTURES_DIRECTORY

NON_UTF8_PATH = "caf\udce9.mp4"
VIDEO_SECONDS = 9
CLASS_NAMES = st.sampled_from(["a", "b", "c"])
TIME_RANGES = st.builds(
    lambda start, length: TimeRange("digest", NON_UTF8_PATH, start, start + length),
    st.integers(0, 5),
    st.integers(1, 4),
)
# Each operation is the name of a method of `CheckedStore`, followed by its arguments.
OPERATIONS = st.one_of(
    st.tuples(st.just("set_label"), TIME_RANGES, st.none() | CLASS_NAMES),
    st.tuples(st.just("rename_class"), CLASS_NAMES, CLASS_NAMES),
    st.tuples(st.just("remove_class"), CLASS_NAMES),
    st.tuples(st.just("accept_suggestion"), TIME_RANGES, CLASS_NAMES),
    st.tuples(st.just("undo")),
    st.tuples(st.just("redo")),
)


class State(NamedTuple):
    classes: set[str]
    label_by_second: list[str | None]


class CheckedStore:
    """Applies each operation both to a `LabelStore` and to a reference model that has one label for each second."""

    def __init__(self, directory):
        self.directory = directory
        self.state = State(set(), [None] * VIDEO_SECONDS)
        self.undo_stack = []
        self.redo_stack = []

    @property
    def store(self):
        """A new object each time, as after a restart."""
        return LabelStore(self.directory)

    def push_state(self, classes, label_by_second):
        self.undo_stack.append(self.state)
        self.redo_stack.clear()
        self.state = State(classes - {None}, label_by_second)

    def set_label(self, time_range, name):
        self.store.set_labels([(time_range, name)])
        labels = list(self.state.label_by_second)
        labels[time_range.start : time_range.end] = [name] * (time_range.end - time_range.start)
        if name is not None or labels != self.state.label_by_second:
            self.push_state(self.state.classes | {name}, labels)

    def accept_suggestion(self, time_range, name):
        labels = list(self.state.label_by_second)
        for second in range(time_range.start, time_range.end):
            labels[second] = labels[second] or name
        is_change = name in self.state.classes and labels != self.state.label_by_second
        assert self.store.accept_suggestions([(time_range, name)]) == int(is_change)
        if is_change:
            self.push_state(self.state.classes, labels)

    def replace_class_in_model(self, name, new_name):
        labels = [new_name if label == name else label for label in self.state.label_by_second]
        self.push_state((self.state.classes - {name}) | {new_name}, labels)

    def rename_class(self, name, new_name):
        if name in self.state.classes:
            self.store.rename_class(name, new_name)
            self.replace_class_in_model(name, new_name)

    def remove_class(self, name):
        if name in self.state.classes:
            self.store.remove_class(name)
            self.replace_class_in_model(name, None)

    def undo(self):
        description = self.store.read_history().undo
        assert self.store.undo() == description
        assert (description is not None) == bool(self.undo_stack)
        if self.undo_stack:
            self.redo_stack.append(self.state)
            self.state = self.undo_stack.pop()

    def redo(self):
        description = self.store.read_history().redo
        assert self.store.redo() == description
        assert (description is not None) == bool(self.redo_stack)
        if self.redo_stack:
            self.undo_stack.append(self.state)
            self.state = self.redo_stack.pop()

    def assert_store_matches_model(self):
        classes, labels = self.store.read_labels()
        assert sorted(classes) == sorted(self.state.classes)
        for second, expected_name in enumerate(self.state.label_by_second):
            names = [name for time_range, name in labels if time_range.start <= second < time_range.end]
            assert names == ([expected_name] if expected_name else [])
        assert all(label.time_range.path == NON_UTF8_PATH for label in labels)


@given(st.lists(OPERATIONS, max_size=14))
def test_label_store_matches_reference_model(operations):
    with tempfile.TemporaryDirectory() as directory:
        checked_store = CheckedStore(Path(directory))
        for method_name, *arguments in operations:
            getattr(checked_store, method_name)(*arguments)
            checked_store.assert_store_matches_model()


def test_format_1_labels_open_with_undo_history(tmp_path):
    original_content = Path(shutil.copy(FIXTURES_DIRECTORY / "format_1/labels.sqlite", tmp_path)).read_bytes()
    store = LabelStore(tmp_path)
    whole_video = TimeRange("a" * 64, NON_UTF8_PATH)
    expected = StoredLabels(
        classes=["hop", "跳", "unused"],
        labels=[
            Label(whole_video._replace(end=2), "hop"),
            Label(whole_video._replace(start=5), "hop"),
            Label(whole_video._replace(start=2, end=5), "跳"),
        ],
    )
    assert store.read_labels() == expected
    assert store.read_history() == History(undo="renaming a class", redo=None)
    assert store.path.read_bytes() == original_content  # Reading needs no write access.

    assert [store.undo() for _ in range(3)] == ["renaming a class", "adding a class", "labelling"]
    assert store.read_labels() == StoredLabels(["jump"], [Label(whole_video, "jump")])
    assert all(store.redo() for _ in range(3))
    assert store.read_labels() == expected


def test_set_labels_normalizes_class_names_and_rolls_back_on_invalid_name(tmp_path):
    store = LabelStore(tmp_path)
    assert store.read_labels() == StoredLabels([], [])
    assert list(tmp_path.iterdir()) == []

    first_video = TimeRange("first", "first.mp4", 0, math.inf)
    second_video = TimeRange("second", "second.mp4", 0, math.inf)
    store.set_labels([(first_video, " Cafe\u0301  au lait"), (second_video, "CAFÉ AU LAIT")])
    with pytest.raises(UserError, match="from 1 to 100"):
        store.set_labels([(first_video, "tea"), (second_video, "x" * 101)])
    name = "Café au lait"
    assert store.read_labels() == StoredLabels([name], [Label(first_video, name), Label(second_video, name)])
