"""Validating a request's rows against a schema built from the model's columns, and converting them to model inputs."""

import re
from collections.abc import Sequence
from datetime import date
from typing import Annotated, Any

from fastapi import HTTPException
from pydantic import AfterValidator, Field, GetPydanticSchema, TypeAdapter, ValidationError
from pydantic_core import core_schema
from typing_extensions import TypedDict

from chainlift.export.runtime import ISO_DATE, InputColumn
from chainlift.io.strings import normalize_label

MAX_ROWS = 10_000
_MAX_LENGTH = 10_000
_MAX_ERRORS = 20
_DATE_PATTERN = re.compile(ISO_DATE)

Row = dict[str, Any]


def null_if_nan(value: Any) -> Any:
    return None if value != value else value


def _validate_date(text: str) -> str:
    if text and not (_DATE_PATTERN.fullmatch(text) and date.fromisoformat(text[:10])):
        raise ValueError("a date must be written as 2026-03-31 or 2026-03-31T14:00:00+02:00")
    return text


_SCALAR_SCHEMA = core_schema.union_schema(
    [
        core_schema.str_schema(strict=True, max_length=_MAX_LENGTH),
        core_schema.bool_schema(strict=True),
        core_schema.int_schema(strict=True),
        core_schema.float_schema(strict=True),
    ],
    custom_error_type="cell_type",
    custom_error_message=f"Input should be text of at most {_MAX_LENGTH:,} characters, a number, true, false or null",
)
_Scalar = Annotated[Any, GetPydanticSchema(lambda *_: _SCALAR_SCHEMA)]
_FIELD_TYPES = {
    "number": float,
    "boolean": bool,
    "date": Annotated[str, AfterValidator(_validate_date)],
    "category": _Scalar,
}


class RowParser:
    """Parses one row or a list of rows. Every column is required and nullable; other fields are ignored.

    An HTTPException's `detail` may quote a row, so it goes only to the client and is never logged.
    """

    def __init__(self, columns: Sequence[InputColumn], plan_columns: Sequence[str], max_rows: int) -> None:
        fields: dict[str, Any] = dict.fromkeys(
            plan_columns, Annotated[_Scalar | None, Field(description="for the plan")]
        )
        for column in columns:
            fields[column.name] = Annotated[_FIELD_TYPES[column.kind] | None, Field(description=column.kind)]
        row = TypedDict("Row", fields)  # type: ignore[misc]
        self._row_adapter = TypeAdapter(row)
        self._list_adapter = TypeAdapter(Annotated[list[row], Field(fail_fast=True, max_length=max_rows)])
        self.columns, self.max_rows = columns, max_rows
        self.example = dict.fromkeys(plan_columns, 1) | {column.name: column.example for column in columns}

    def describe_body(self) -> dict[str, Any]:
        """Return the OpenAPI request body object."""
        schema = self.describe_batch(self._row_adapter.json_schema())
        return {"required": True, "content": {"application/json": {"schema": schema, "example": self.example}}}

    def parse_body(self, body: bytes) -> tuple[list[Row], bool]:
        """Return the rows, and whether the body is a list."""
        is_list = body.lstrip().startswith(b"[")
        try:
            parsed: Any = (self._list_adapter if is_list else self._row_adapter).validate_json(body)
            return (parsed if is_list else [parsed]), is_list
        except ValidationError as error:
            errors = error.errors(include_url=False, include_context=False, include_input=False)[:_MAX_ERRORS]
        if errors[0]["type"] == "too_long":
            raise HTTPException(413, f"A request may hold {self.max_rows:,} rows at most. Send them in parts.")
        raise HTTPException(422, [{**detail, "loc": ["body", *detail["loc"]]} for detail in errors])

    def to_columns(self, rows: Sequence[Row]) -> dict[str, list[Any]]:
        """Return the exported model's inputs. Labels are normalized here exactly as in the Python API."""
        inputs = {}
        for column in self.columns:
            values = [row[column.name] for row in rows]
            if column.kind == "category":
                values = ["" if value is None or value != value else normalize_label(value) for value in values]
            inputs[column.name] = [value or "" for value in values] if column.kind == "date" else values
        return inputs

    def describe_batch(self, schema: dict[str, Any]) -> dict[str, Any]:
        """Return a JSON schema that accepts `schema` or a list of it."""
        return {"oneOf": [schema, {"type": "array", "items": schema, "maxItems": self.max_rows}]}
