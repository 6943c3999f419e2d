"""Runs a task's experiment on each requested split, and averages the results over the splits."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from tcgl_jax.config.loading import replace_values
from tcgl_jax.data_pipelines.datasets.catalog import TEST, TRAIN, CatalogEntry
from tcgl_jax.data_pipelines.datasets.collection import select_split_numbers
from tcgl_jax.reports.scores import Results, format_result
from tcgl_jax.runtime import hosts
from tcgl_jax.tasks.data_sources import DataSource
from tcgl_jax.tasks.experiment import Experiment, Outcome
from tcgl_jax.tasks.reporting import write_run_report
from tcgl_jax.tasks.run_directory import RunDirectory, open_run_directory

# Counts that are summed over the splits, in addition to those whose name contains "videos".
_SUMMED_RESULTS = ("episodes", "test_classes_seen_in_training")


class SplitPlan(NamedTuple):
    """How to run a task on each of its splits.

    Attributes:
        split_numbers: The available splits, from which `data.split_number` selects.
        open_experiment: Reads the data of the split `config.data.split_number`, given that config and the split's
            run directory.
        run_experiment: Trains and evaluates on one split.
    """

    split_numbers: list[int]
    open_experiment: Callable[[ConfigDict, RunDirectory], Experiment]
    run_experiment: Callable[[Experiment], Outcome]


def plan_holdout_splits(
    source: DataSource,
    run_experiment: Callable[[Experiment], Outcome],
    validate_labels: Callable[[ConfigDict, Sequence[CatalogEntry], Sequence[CatalogEntry]], None] | None = None,
) -> SplitPlan:
    """Returns the plan of a task that uses the dataset's train, validation and test splits of videos.

    Args:
        source: The task's data source.
        run_experiment: Trains and evaluates on one split.
        validate_labels: Checks the config, the training entries and the test entries of a split before any video is
            read, and raises `UserError` if the task cannot run on them.
    """

    def open_experiment(config: ConfigDict, run_directory: RunDirectory) -> Experiment:
        catalog = source.collection.get_split_catalog(config.data.split_number)
        if validate_labels:
            train_entries = [entry for entry in catalog.entries if entry.split == TRAIN]
            test_entries = [entry for entry in catalog.entries if entry.split == TEST]
            validate_labels(config, train_entries, test_entries)
        return source.open_experiment(config, run_directory, catalog)

    return SplitPlan(source.collection.get_split_numbers(), open_experiment, run_experiment)


def _run_split(config: ConfigDict, run_directory: RunDirectory, plan: SplitPlan) -> Results:
    """Runs the experiment of one split, and writes its results and report."""
    experiment = plan.open_experiment(config, run_directory)
    dataset = experiment.dataset
    run_directory.write_json("skipped.json", {"unreadable": dataset.unreadable, "missing": dataset.missing})
    outcome = plan.run_experiment(experiment)
    results = outcome.results | {"videos_unreadable": len(dataset.unreadable), "videos_missing": len(dataset.missing)}
    run_directory.write_json("results.json", results)
    if hosts.is_primary_host():
        write_run_report(experiment, outcome, results)
    return results


def _aggregate_results(split_results: list[Results]) -> Results:
    """Returns the mean of each fraction and the sum of each video count over the splits.

    A fraction with a confidence interval also gets the interval of its mean, and its standard deviation over splits.
    """
    split_count = len(split_results)
    aggregate: Results = {}
    for name, first_value in split_results[0].items():
        values = np.array([results.get(name, 0) for results in split_results])
        if name.endswith("_ci95"):
            metric_name = name.removesuffix("_ci95")
            metric_values = np.array([results[metric_name] for results in split_results])
            aggregate[name] = float(np.linalg.norm(values) / split_count)
            aggregate[f"{metric_name}_deviation"] = float(metric_values.std(ddof=1))
        elif isinstance(first_value, float):
            aggregate[name] = float(values.mean())
        elif isinstance(first_value, str):
            aggregate[name] = first_value
        elif "videos" in name or name in _SUMMED_RESULTS:
            aggregate[name] = int(values.sum())
    return aggregate | {"splits": split_count}


def _tabulate_results(results_by_split: dict[str, Results], aggregate: Results) -> list[list[str]]:
    """Returns a header and a row for each split, with the numeric results in `aggregate` other than baselines."""
    first_results = next(iter(results_by_split.values()))
    columns = [
        name
        for name, value in first_results.items()
        if name in aggregate and not name.startswith("baseline") and not isinstance(value, str)
    ]
    table = [["run", *columns]]
    for split_name, results in results_by_split.items():
        table.append([split_name, *(format_result(results.get(column, "")) for column in columns)])
    return table


def run_splits(
    config: ConfigDict, workdir: Path, plan: SplitPlan, get_stored_config: Callable[[ConfigDict], dict[str, Any]]
) -> Results:
    """Runs one split in `workdir`, or each of several splits in its subdirectory `split_N`.

    Args:
        config: The resolved config. If `data.split_number` is 0, all the splits run.
        workdir: The run directory.
        plan: The task's plan.
        get_stored_config: Returns the part of a config that a run of the task stores.

    Returns:
        The results of the one split, or their aggregate over the splits.
    """
    split_configs = {
        f"split_{number}": replace_values(config, {"data.split_number": number})
        for number in select_split_numbers(config.data.split_number, plan.split_numbers)
    }
    if len(split_configs) == 1:
        (split_config,) = split_configs.values()
        with open_run_directory(workdir, get_stored_config(split_config)) as run_directory:
            return _run_split(split_config, run_directory, plan)

    with open_run_directory(workdir, get_stored_config(config)) as run_directory:
        results_by_split = {}
        for split_name, split_config in split_configs.items():
            with open_run_directory(workdir / split_name, get_stored_config(split_config)) as split_directory:
                results_by_split[split_name] = _run_split(split_config, split_directory, plan)
        aggregate = _aggregate_results(list(results_by_split.values()))
        run_directory.write_summary(aggregate, _tabulate_results(results_by_split, aggregate))
    return aggregate
