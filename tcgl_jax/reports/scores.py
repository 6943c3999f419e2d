"""Formats a run's results, for both the terminal and the HTML report."""

from collections.abc import Mapping
from typing import NamedTuple

# The contents of results.json. Fractions are floats, and counts are integers.
Results = dict[str, float | int | str]


class Score(NamedTuple):
    """One formatted result.

    Attributes:
        name: The key in the results.
        value: The formatted value.
        baseline: The baseline's formatted value followed by its name, or empty if the result has no baseline.
    """

    name: str
    value: str
    baseline: str


def format_result(value: float | str) -> str:
    """Returns a float as a percentage, and a count or a string unchanged."""
    return f"{value:.1%}" if isinstance(value, float) else str(value)


def format_scores(results: Mapping[str, float | str]) -> list[Score]:
    """Returns one `Score` for each of the `results`, with each `baseline_NAME` merged into the row of `NAME`."""
    scores = []
    for name, value in results.items():
        run_name, separator, metric_name = name.rpartition(".")  # A sweep prefixes each name with its variant.
        if metric_name.startswith("baseline"):
            continue
        baseline_value = results.get(f"{run_name}{separator}baseline_{metric_name}")
        baseline_name = "on noise" if metric_name.startswith("order") else results.get("baseline")
        baseline = "" if baseline_value is None else f"{format_result(baseline_value)} {baseline_name}"
        scores.append(Score(name, format_result(value), baseline))
    return scores


def to_baseline_results(baseline_name: str, metrics: Mapping[str, float]) -> Results:
    """Returns a baseline's `metrics` under the keys `baseline_NAME`, and `baseline_name` under `baseline`."""
    return {"baseline": baseline_name, **{f"baseline_{name}": value for name, value in metrics.items()}}
