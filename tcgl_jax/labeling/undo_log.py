"""Undo and redo for changes to SQLite tables.

Each stack is a table of steps. A step has a description and the operations that revert it, as a JSON list of
`[table, row_id, values]`. `values` is null to delete the row, and otherwise holds the row to insert again.
"""

import json
import os
import sqlite3
from typing import NamedTuple

UNDO_TABLE = "history"
REDO_TABLE = "redo"
STACK_COLUMNS = "id INTEGER PRIMARY KEY, action, reversals"
_MAX_STEP_COUNT = 200


class Step(NamedTuple):
    """An entry of the undo or redo stack.

    Attributes:
        step_id: Its `id` in the stack's table.
        description: What the change did, for display.
        reversals_json: The operations that revert the change.
    """

    step_id: int
    description: str
    reversals_json: str


class ReversibleEdit:
    """Inserts and deletes rows within one transaction, and records how to revert each change.

    The first column of every table must be `id INTEGER PRIMARY KEY`.

    Attributes:
        connection: The connection that holds the transaction.
        description: What the edit does, for display.
    """

    def __init__(self, connection: sqlite3.Connection, description: str) -> None:
        self.connection = connection
        self.description = description
        self._reversals: list[tuple[str, int, list[object] | None]] = []

    @property
    def has_changes(self) -> bool:
        """Whether any row has been inserted or deleted."""
        return bool(self._reversals)

    def insert_row(self, table: str, *values: object, row_id: int | None = None) -> int:
        """Inserts a row whose columns after `id` are `values`, and returns its id. SQLite picks one by default."""
        cursor = self.connection.execute(f"INSERT INTO {table} VALUES (?{', ?' * len(values)})", (row_id, *values))
        row_id = cursor.lastrowid or 0
        self._reversals.append((table, row_id, None))
        return row_id

    def delete_rows(self, table: str, condition: str, *parameters: object) -> list[tuple]:
        """Deletes and returns the rows that satisfy the SQL `condition`, whose placeholders take `parameters`."""
        rows = self.connection.execute(f"SELECT * FROM {table} WHERE {condition}", parameters).fetchall()
        self.connection.execute(f"DELETE FROM {table} WHERE {condition}", parameters)
        self._reversals += [(table, row_id, values) for row_id, *values in rows]
        return rows

    def push_step(self, stack: str) -> None:
        """Pushes this edit onto the table `stack`, and drops the steps beyond its size limit."""
        # JSON has no bytes, so a path is stored as a list of one string.
        reversals_json = json.dumps(self._reversals, default=lambda path: [os.fsdecode(path)])
        cursor = self.connection.execute(f"INSERT INTO {stack} VALUES (NULL, ?, ?)", (self.description, reversals_json))
        self.connection.execute(f"DELETE FROM {stack} WHERE id <= ?", [(cursor.lastrowid or 0) - _MAX_STEP_COUNT])


def get_last_step(connection: sqlite3.Connection, stack: str) -> Step | None:
    """Returns the top of the table `stack`, or None if the table is empty or does not exist."""
    if not connection.execute("SELECT 1 FROM sqlite_master WHERE name = ?", [stack]).fetchone():
        return None
    row = connection.execute(f"SELECT id, action, reversals FROM {stack} ORDER BY id DESC LIMIT 1").fetchone()
    return Step(*row) if row else None


def revert_last_step(connection: sqlite3.Connection, stack: str, opposite_stack: str) -> str | None:
    """Pops a step from one stack, reverts it, and pushes the inverse onto the other stack.

    Args:
        connection: A connection that holds the write lock.
        stack: `UNDO_TABLE` to undo, or `REDO_TABLE` to redo.
        opposite_stack: The other of the two.

    Returns:
        The step's description, or None if `stack` is empty.
    """
    step = get_last_step(connection, stack)
    if step is None:
        return None
    edit = ReversibleEdit(connection, step.description)
    for table, row_id, json_values in reversed(json.loads(step.reversals_json)):
        if json_values is None:
            edit.delete_rows(table, "id = ?", row_id)
        else:
            values = [os.fsencode(value[0]) if isinstance(value, list) else value for value in json_values]
            edit.insert_row(table, *values, row_id=row_id)
    connection.execute(f"DELETE FROM {stack} WHERE id = ?", [step.step_id])
    edit.push_step(opposite_stack)
    return step.description
