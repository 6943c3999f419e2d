"""The `sweep` task: pretrains once for each ablation, and collects the results in a table."""

import logging
from pathlib import Path
from typing import Any, override

import jax
from ml_collections import ConfigDict

from tcgl_jax.config.loading import flatten_config, load_config, replace_values
from tcgl_jax.config.validation import require
from tcgl_jax.configs.ablations import ABLATIONS
from tcgl_jax.errors import UserError
from tcgl_jax.reports.scores import Results, format_result
from tcgl_jax.runtime import hosts
from tcgl_jax.tasks import runner
from tcgl_jax.tasks.builtin.pretrain import PretrainTask
from tcgl_jax.tasks.registry import register_task, validate_config
from tcgl_jax.tasks.run_directory import open_run_directory
from tcgl_jax.utils.files import write_text

_log = logging.getLogger(__name__)

_TABLE_HEADER = ["run", "setting", "order_accuracy", "on_noise", "recall_at_1", "top1"]
# A downstream run takes these keys and sections from the sweep, and the rest from its own config.
_DOWNSTREAM_SHARED_KEYS = ("seed", "dtype", "data", "hosts")


def _list_variants(config: ConfigDict) -> list[tuple[str, dict[str, Any]]]:
    """Returns the name and the overrides of the base run and of each selected ablation that differs from it."""
    if config.sweep.groups == "all":
        group_names = list(ABLATIONS)
    else:
        group_names = [name.strip() for name in config.sweep.groups.split(",")]
    base_values = flatten_config(config.to_dict())
    variants: list[tuple[str, dict[str, Any]]] = [("base", {})]
    for group_name in group_names:
        if group_name not in ABLATIONS:
            raise UserError(f"sweep.groups must be all, or any of {', '.join(ABLATIONS)}, got {group_name!r}.")
        for variant_name, overrides in ABLATIONS[group_name].items():
            effective_overrides = {key: value for key, value in overrides.items() if base_values[key] != value}
            if effective_overrides:
                variants.append((variant_name, effective_overrides))
    return variants


def _create_downstream_config(config: ConfigDict, encoder_directory: Path) -> ConfigDict:
    """Returns the validated config `sweep.downstream`, which evaluates the run in `encoder_directory`."""
    downstream_config = load_config(config.sweep.downstream, {"encoder": encoder_directory})
    downstream_config.update({key: config[key] for key in _DOWNSTREAM_SHARED_KEYS})
    validate_config(downstream_config, jax.device_count())
    return downstream_config


def _run_variant(config: ConfigDict, workdir: Path) -> Results:
    """Pretrains one variant, and runs the downstream task on it if the videos have labels."""
    results = runner.run(config, workdir)
    has_labels = "recall_at_1" in results
    if config.sweep.downstream and has_labels:
        results = runner.run(_create_downstream_config(config, workdir), workdir / "downstream") | results
    jax.clear_caches()  # The next variant shares no compiled code with this one.
    return results


def _format_markdown_table(rows: list[list[str]]) -> str:
    separator = ["---"] * len(_TABLE_HEADER)
    return "".join(f"| {' | '.join(cells)} |\n" for cells in (_TABLE_HEADER, separator, *rows))


class SweepTask(PretrainTask):
    """Each variant is an ordinary pretraining run in a subdirectory, and resumes like one.

    The results are named `VARIANT.NAME`, and are also written to `table.md`.
    """

    config_keys = (*PretrainTask.config_keys, "sweep")

    @override
    def validate_config(self, config: ConfigDict, device_count: int) -> None:
        super().validate_config(config, device_count)
        require(
            not config.encoder, f"A sweep starts from random weights, so encoder must be empty, got {config.encoder!r}."
        )

    @override
    def run(self, config: ConfigDict, workdir: Path) -> Results:
        variants = _list_variants(config)
        if config.sweep.downstream:
            _create_downstream_config(config, workdir)  # An invalid config must fail before any training.
        results: Results = {}
        rows = []
        with open_run_directory(workdir, self.get_stored_config(config)) as run_directory:
            for name, overrides in variants:
                variant_config = replace_values(config, {"task": "pretrain", **overrides})
                description = ", ".join(f"{key}={value}" for key, value in overrides.items())
                try:
                    validate_config(variant_config, jax.device_count())
                except UserError as error:
                    rows.append(["", description, f"Not run: {error}", "", "", ""])
                    continue
                _log.info("Ablation %s. %s", name, description)
                variant_results = _run_variant(variant_config, workdir / name)
                order_key = "order_accuracy_given_graph" if variant_config.loss.order_reads_graph else "order_accuracy"
                keys = [order_key, f"baseline_{order_key}", "recall_at_1", "top1"]
                rows.append([name, description, *(format_result(variant_results.get(key, "")) for key in keys)])
                results |= {f"{name}.{key}": variant_results[key] for key in keys if key in variant_results}
            run_directory.write_summary(results, [_TABLE_HEADER, *rows])
            if hosts.is_primary_host():
                write_text(workdir / "table.md", _format_markdown_table(rows))
        return results


register_task("sweep", SweepTask())
