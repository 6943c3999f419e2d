"""Detection of the annotation format at `data.splits`, and dispatch to its reader."""

from pathlib import Path

from tcgl_jax.data_pipelines.datasets.annotations.csv_reader import read_csv_annotations
from tcgl_jax.data_pipelines.datasets.annotations.few_shot_lists import find_few_shot_lists, read_few_shot_list
from tcgl_jax.data_pipelines.datasets.annotations.mmaction_lists import find_mmaction_lists, read_mmaction_lists
from tcgl_jax.data_pipelines.datasets.annotations.official_lists import find_official_split_numbers, read_official_lists
from tcgl_jax.data_pipelines.datasets.annotations.rows import AnnotationRow
from tcgl_jax.data_pipelines.datasets.catalog import TEST, VALIDATION
from tcgl_jax.errors import UserError


def _find_csv_files(directory: Path) -> list[Path]:
    return sorted(directory.glob("[!.]*.[cC][sS][vV]"))


def find_split_numbers(path: Path | None) -> list[int]:
    """Returns the numbered splits that the annotations at `path` define. Without any, this is `[1]`."""
    if not path or not path.is_dir():
        return [1]
    if official_numbers := find_official_split_numbers(path):
        return official_numbers
    if _find_csv_files(path):
        return [1]
    return sorted(find_mmaction_lists(path)) or [1]


def _check_group_splits(rows: list[AnnotationRow]) -> None:
    """Raises `UserError` if a value of the `group` column is in two splits.

    Groups inferred from file names or YouTube IDs are not checked, because official splits may divide them.
    """
    first_rows: dict[str, AnnotationRow] = {}
    for row in rows:
        group_key = row.group_key
        if not group_key or not row.split or row.untrimmed_name:
            continue
        first_row = first_rows.setdefault(group_key, row)
        if first_row.split != row.split:
            raise UserError(
                f"{row.location}: the group {row.group!r} is in both {first_row.split} and {row.split}, which would "
                f"inflate the scores. {row.name} is in {row.split}, but {first_row.name} ({first_row.location}) is in "
                f"{first_row.split}. Put all rows of a group in one split."
            )


def _read_csv_files(csv_paths: list[Path]) -> list[AnnotationRow]:
    rows = [row for csv_path in csv_paths for row in read_csv_annotations(csv_path)]
    if len(csv_paths) > 1 and not all(row.split for row in rows):
        raise UserError(
            f"{csv_paths[0].parent} contains several CSV files, so every row needs a split column with train, val or "
            "test."
        )
    _check_group_splits(rows)
    if any(row.untrimmed_name and row.split == VALIDATION for row in rows):
        # Kinetics is scored on its validation split, because its test split was published without labels.
        return [row for row in rows if row.split != TEST]
    return rows


def read_annotations(path: Path, split_number: int) -> list[AnnotationRow]:
    """Reads annotation files in any supported format.

    Args:
        path: A CSV file, or a directory. In order of precedence, a directory may contain UCF101's or HMDB51's lists,
            CSV files, MMAction2's lists or few-shot lists.
        split_number: One of `find_split_numbers(path)`.

    Returns:
        One row per listed video.

    Raises:
        UserError: If `path` does not exist, has no supported files, or has invalid ones.
    """
    if not path.exists():
        raise UserError(f"data.splits is {path}, which does not exist.")
    if not path.is_dir():
        return _read_csv_files([path])
    if find_official_split_numbers(path):
        return read_official_lists(path, split_number)
    if csv_paths := _find_csv_files(path):
        return _read_csv_files(csv_paths)
    if mmaction_lists := find_mmaction_lists(path):
        return read_mmaction_lists(mmaction_lists[split_number])
    if few_shot_lists := find_few_shot_lists(path):
        return [row for list_path in few_shot_lists for row in read_few_shot_list(list_path)]
    raise UserError(
        f"{path} contains no UCF101 lists (trainlist01.txt), HMDB51 lists (*_test_split1.txt), "
        "MMAction2 or few-shot lists (train.txt or train.list) or CSV files."
    )
