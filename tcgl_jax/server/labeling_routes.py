"""The API routes for labeling. Each change is committed to disk before its response is sent."""

from http import HTTPStatus
from typing import Annotated

import numpy as np
from fastapi import APIRouter, Body, Query, Response

from tcgl_jax.labeling.active_learning import NO_CLASS
from tcgl_jax.labeling.export import get_label_rows
from tcgl_jax.reports.tables import format_csv
from tcgl_jax.server import schemas
from tcgl_jax.server.access_control import MAX_UPLOAD_BYTES
from tcgl_jax.server.index_service import IndexService, NotFoundError, format_path
from tcgl_jax.server.search_routes import NonNegativeInt, ResultCount

_MAX_BATCH_SIZE = 10_000
_BATCH_BODY = Body(max_length=_MAX_BATCH_SIZE)
Revision = Annotated[str | None, Query(description="From /api/history. If the labels changed since, the status is 409")]


def create_router(service: IndexService) -> APIRouter:
    """Returns the routes that read and edit the labels of `service`."""
    router = APIRouter(prefix="/api", tags=["labels"])

    @router.get("/index")
    def get_index_summary() -> schemas.IndexSummary:
        """Returns the size of the index, and its classes."""
        suggestions = service.get_suggestions()
        is_suggested = ~suggestions.is_confirmed & (suggestions.class_indices != NO_CLASS)
        suggested_counts = np.bincount(suggestions.class_indices[is_suggested], minlength=len(suggestions.classes))
        return schemas.IndexSummary(
            folder=format_path(suggestions.overview.root),
            videos=len(suggestions.overview.videos),
            segments=len(suggestions.class_indices),
            reads_text=service.index.encoder.supports_text,
            upload_limit=MAX_UPLOAD_BYTES,
            classes=[
                schemas.ClassSummary(name=name, confirmed=len(suggestions.confirmed_clips[name]), suggested=count)
                for name, count in zip(suggestions.classes, suggested_counts.tolist(), strict=True)
            ],
        )

    @router.get("/next")
    def list_segments_to_label(limit: ResultCount = 24) -> schemas.ItemPage:
        """Returns the segments that would be most informative to label, best first."""
        suggestions = service.get_suggestions()
        items = service.get_segment_items(suggestions.overview, suggestions.most_informative_segments)[:limit]
        return schemas.ItemPage(total=len(items), items=items)

    @router.get("/labels")
    def list_class_items(
        label: str, confirmed: bool = False, offset: NonNegativeInt = 0, limit: ResultCount = 60
    ) -> schemas.ItemPage:
        """Returns a class's suggested segments by descending confidence or, with `confirmed`, its labeled ranges."""
        suggestions = service.get_suggestions()
        if label not in suggestions.classes:
            raise NotFoundError(f"There is no class {label!r}.")
        page = slice(offset, offset + limit)
        if confirmed:
            clips = suggestions.confirmed_clips[label]
            return schemas.ItemPage(total=len(clips), items=service.get_clip_items(clips[page]))
        segment_indices = suggestions.get_suggested_segments(label)
        items = service.get_segment_items(suggestions.overview, segment_indices[page])
        return schemas.ItemPage(total=len(segment_indices), items=items)

    @router.post("/labels", status_code=HTTPStatus.NO_CONTENT)
    def set_labels(labels: Annotated[list[schemas.LabelAssignment], _BATCH_BODY]) -> None:
        """Sets or clears the labels of time ranges, as one undoable change. Their previous labels are replaced."""
        with service.edit_labels() as label_store:
            label_store.set_labels([(service.resolve_time_range(entry), entry.label) for entry in labels])

    @router.post("/labels/accept")
    def accept_suggestions(suggestions: Annotated[list[schemas.Suggestion], _BATCH_BODY]) -> schemas.AcceptResult:
        """Confirms suggested labels, as one undoable change. It never replaces or shortens a confirmed label."""
        with service.edit_labels() as label_store:
            time_ranges = [service.resolve_time_range(suggestion) for suggestion in suggestions]
            current_items = service.look_up_items(suggestions)
            accepted_count = label_store.accept_suggestions(
                (time_range, suggestion.label)
                for time_range, suggestion, item in zip(time_ranges, suggestions, current_items, strict=True)
                if not item.confirmed
            )
        return schemas.AcceptResult(accepted=accepted_count, skipped=len(suggestions) - accepted_count)

    @router.post("/labels/lookup")
    def look_up_labels(time_ranges: Annotated[list[schemas.TimeRange], _BATCH_BODY]) -> list[schemas.Item]:
        """Returns the current label, confirmed or suggested, of each time range."""
        return service.look_up_items(time_ranges)

    @router.get("/labels.csv", response_class=Response)
    def export_labels(suggested: bool = False) -> Response:
        """Returns the labels as a CSV file for `data.splits`. Its `status` column is `confirmed` or `suggested`."""
        text = format_csv(get_label_rows(service.get_suggestions(), suggested)) or "path,label"
        headers = {"content-disposition": 'attachment; filename="labels.csv"'}
        return Response(f"{text}\n".encode("utf-8-sig", "replace"), headers=headers, media_type="text/csv")

    @router.post("/classes", status_code=HTTPStatus.NO_CONTENT)
    def add_class(body: schemas.ClassName) -> None:
        """Creates a class without labels."""
        with service.edit_labels() as label_store:
            label_store.add_class(body.name)

    @router.post("/classes/rename", status_code=HTTPStatus.NO_CONTENT)
    def rename_class(body: schemas.ClassRename) -> None:
        """Renames a class, or merges it into another."""
        with service.edit_labels() as label_store:
            label_store.rename_class(body.name, body.new_name)

    @router.post("/classes/remove", status_code=HTTPStatus.NO_CONTENT)
    def remove_class(body: schemas.ClassName) -> None:
        """Removes a class and its labels."""
        with service.edit_labels() as label_store:
            label_store.remove_class(body.name)

    @router.get("/history")
    def get_history() -> schemas.History:
        """Returns the changes that an undo and a redo would apply. Poll it to detect changes to the labels."""
        return service.get_history()

    @router.post("/undo")
    def undo_change(revision: Revision = None) -> schemas.UndoResult:
        """Reverts the latest change. The last 200 changes can be undone."""
        with service.edit_labels(revision) as label_store:
            return schemas.UndoResult(undone=label_store.undo())

    @router.post("/redo")
    def redo_change(revision: Revision = None) -> schemas.RedoResult:
        """Reapplies the change that was last undone, unless another change has been made since."""
        with service.edit_labels(revision) as label_store:
            return schemas.RedoResult(redone=label_store.redo())

    return router
