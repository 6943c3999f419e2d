"""The fields of `--json` and the columns of `--csv`. Programs depend on their names and order."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tcgl_jax.data_pipelines.video.validation import Checked
    from tcgl_jax.features.cache_management import Cached
    from tcgl_jax.index.building import IndexUpdate
    from tcgl_jax.index.search import Hit
    from tcgl_jax.inference.classification import Prediction


def serialize_checked(row: "Checked") -> dict[str, Any]:
    """Returns one row of `tcgl check`."""
    return {
        "path": row.path,
        "frames": row.frames,
        "height": row.height,
        "width": row.width,
        "seconds": row.seconds,
        "error": row.error,
        "damage": row.damage,
    }


def serialize_index_update(update: "IndexUpdate") -> dict[str, Any]:
    """Returns the summary of `tcgl index`."""
    return {
        "embedded": update.embedded,
        "unchanged": update.unchanged,
        "removed": update.removed,
        "segments": update.segments,
        "unreadable": update.unreadable,
        "absent": update.absent,
    }


def serialize_hit(hit: "Hit") -> dict[str, Any]:
    """Returns one row of `tcgl search`."""
    return {"path": hit.path, "score": hit.score, "start": hit.start, "end": hit.end}


def serialize_duplicate_pair(hit: "Hit", other: "Hit") -> dict[str, Any]:
    """Returns one row of `tcgl search --duplicates`."""
    return serialize_hit(hit) | {"other_path": other.path, "other_start": other.start, "other_end": other.end}


def serialize_prediction(row: "Prediction", include_times: bool) -> dict[str, Any]:
    """Returns one row of `tcgl classify`, with `start` and `end` if `include_times` is set."""
    return {
        "path": row.path,
        "label": row.label,
        "score": row.score,
        **({"start": row.start, "end": row.end} if include_times else {}),
        "error": row.error,
        "runner_up": row.runner_up,
        "runner_up_score": row.runner_up_score,
    }


def serialize_cached(row: "Cached") -> dict[str, Any]:
    """Returns one row of `tcgl cache`."""
    return {"kind": row.kind, "bytes": row.bytes, "pruned_bytes": row.pruned_bytes}
