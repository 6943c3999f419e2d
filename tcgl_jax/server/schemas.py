"""The request and response bodies of the JSON API. All times are in seconds."""

from typing import Annotated

from pydantic import BaseModel, Field

Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class TimeRange(BaseModel):
    """A time range in an indexed video."""

    video: str = Field(description="The video's ID, which does not change when its file moves")
    start: Seconds = 0
    end: Seconds | None = Field(None, description="By default, the end of the video")


class ConfirmedRange(BaseModel):
    """A confirmed label, and the time range that it covers."""

    start: float
    end: float
    label: str


class Item(BaseModel):
    """A time range in an indexed video, with its labels."""

    video: str = Field(description="The video's ID")
    path: str = Field(description="The path, relative to the indexed directory")
    start: float
    end: float
    seconds: float = Field(description="The duration of the whole video")
    score: float | None = Field(None, description="The similarity, for a search result or a duplicate")
    label: str | None = None
    confirmed: bool = Field(False, description="False if the label is only suggested")
    confidence: float | None = Field(None, description="The probability of a suggested label")
    ranges: list[ConfirmedRange] = Field(description="Every confirmed label that overlaps the item, not clipped to it")


class ItemPage(BaseModel):
    """One page of a list of items."""

    total: int = Field(description="The length of the whole list")
    items: list[Item]


class SearchResults(BaseModel):
    """The results of a search, best first."""

    good_from: float | None = Field(description="The minimum score of a good match, if the encoder is calibrated")
    items: list[Item]


class ClassSummary(BaseModel):
    """A class, and its label counts."""

    name: str
    confirmed: int = Field(description="The number of labeled ranges. A long range counts once per segment")
    suggested: int = Field(description="The number of segments for which the class is suggested")


class IndexSummary(BaseModel):
    """The size, capabilities and classes of the index."""

    folder: str = Field(description="The indexed directory")
    videos: int = Field(description="The number of videos")
    segments: int = Field(description="The number of segments")
    reads_text: bool = Field(description="Whether the encoder supports text search")
    upload_limit: int = Field(description="The maximum size of an upload, in bytes")
    classes: list[ClassSummary]


class Duplicates(BaseModel):
    """The status and the result of the duplicate search."""

    ready: bool = Field(description="The first request starts the search. Poll until this is true")
    pairs: list[tuple[Item, Item]]


class LabelAssignment(TimeRange):
    """A label to set or clear on a time range."""

    label: str | None = Field(description="A class name, which is created if it is new. Null clears the time range")


class Suggestion(TimeRange):
    """A suggested label to accept."""

    label: str


class AcceptResult(BaseModel):
    """The result of accepting suggestions."""

    accepted: int = Field(description="The number of suggestions that were confirmed")
    skipped: int = Field(description="The number that already had a confirmed label, or whose class no longer exists")


class ClassName(BaseModel):
    """The name of a class."""

    name: str


class ClassRename(ClassName):
    """The current and the new name of a class."""

    new_name: str = Field(description="If another class has this name, the two are merged")


class UndoResult(BaseModel):
    """The result of an undo."""

    undone: str | None = Field(description="A description of the reverted change, or null if there was none")


class RedoResult(BaseModel):
    """The result of a redo."""

    redone: str | None = Field(description="A description of the reapplied change, or null if there was none")


class History(BaseModel):
    """The state of the undo history."""

    revision: str = Field(description="A value that changes whenever the labels do")
    undo: str | None = Field(description="The change that an undo would revert")
    redo: str | None = Field(description="The change that a redo would reapply")


class Timeline(BaseModel):
    """The offset between a file's timestamps and the index's times."""

    origin: float = Field(description="The timestamp in the file that corresponds to time 0 in the index")


class Embedding(BaseModel):
    """The embedding of one video."""

    embedding: list[float]
