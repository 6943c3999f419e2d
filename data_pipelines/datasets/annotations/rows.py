"""The row type that every annotation reader returns, and text utilities that the readers share."""

import dataclasses
import re
from pathlib import Path

from tcgl_jax.data_pipelines.datasets.catalog import TimeRange
from tcgl_jax.data_pipelines.datasets.name_normalization import normalize_name
from tcgl_jax.errors import UserError

# The supported CSV separators.
SEPARATORS = ",;\t|"
# The whitespace, separators and quotes that a spreadsheet may add around a line with a single value.
PADDING_CHARACTERS = " \t\xa0,;|\"'"


@dataclasses.dataclass(frozen=True)
class AnnotationRow:
    """One video in an annotation file, before it is matched to a file on disk.

    Attributes:
        name: The listed path or file name. Its extension is optional.
        split: The canonical name of the split, if one is listed.
        label: The class name, if one is listed.
        group: The recording that the video was cut from, if one is listed.
        time_range: The part of the file to use, or None for the whole file.
        untrimmed_name: For a Kinetics clip, the name of the full video, which is used if no file matches `name`.
            `time_range` then applies only to the full video.
        location: The annotation file and line number, for error messages.
    """

    name: str
    split: str | None
    label: str | None = None
    group: str | None = None
    time_range: TimeRange | None = None
    untrimmed_name: str | None = None
    location: str = dataclasses.field(default="", compare=False)

    @property
    def group_key(self) -> str | None:
        """The normalized `group`, which is equal for all of its spellings."""
        return normalize_name(self.group) if self.group else None


def read_text(path: Path) -> str:
    """Returns the text of the file `path` without a byte order mark. Raises `UserError` if it is not UTF-8."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8 (in Excel, as 'CSV UTF-8').") from None


def is_ambiguous_number(text: str, separator: str) -> bool:
    """Returns whether `text`, such as `1,500`, could contain either a decimal mark or a thousands separator.

    Args:
        text: The content of a CSV cell.
        separator: The file's CSV separator. In locales that use `;`, a period may also separate thousands.
    """
    thousands_separators = ",." if separator == ";" else ","
    return bool(re.fullmatch(rf"-?[1-9]\d{{0,2}}[{thousands_separators}]\d{{3}}", text))
