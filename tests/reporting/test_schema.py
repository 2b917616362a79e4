"""The schema declares the keys of every record that a result can hold."""

from dataclasses import dataclass, fields, is_dataclass
from typing import get_args

import pytest

from chainlift.results import schema
from chainlift.results.comparison import Comparison
from chainlift.results.evaluation import Evaluation
from chainlift.results.funnel_evaluation import FunnelEvaluation
from chainlift.results.readout import Readout
from chainlift.results.send_list import SendList
from chainlift.results.tuning import Tuning
from chainlift.stats.estimates import Estimate


def find_record_types(annotation):
    children = get_args(annotation)
    if is_dataclass(annotation):
        yield annotation
        attributes = schema.get_attributes(annotation).values()
        children = [field.type for field in fields(annotation) if field.name in attributes]
    for child in children:
        yield from find_record_types(child)


def test_every_reachable_record_has_a_schema_that_names_its_attributes():
    results = (Comparison, Evaluation, FunnelEvaluation, Readout, SendList, Tuning)
    record_types = {record_type for result in results for record_type in find_record_types(result)}
    assert sorted(record_type.__name__ for record_type in record_types) == sorted(schema.RECORD_KEYS)
    for record_type in record_types:
        properties = {name for name, member in vars(record_type).items() if isinstance(member, property)}
        assert set(schema.get_attributes(record_type).values()) <= {*properties, *record_type.__dataclass_fields__}


@pytest.fixture
def record():
    @dataclass
    class Example:
        renamed: Estimate
        added: int

    return Example(Estimate(2.0, 0.5, 1.0, 3.0), 7)


@pytest.mark.parametrize("convert", [schema.to_builtins, lambda record: schema.build_frame([record])])
def test_a_field_that_is_neither_declared_nor_excluded_raises(record, convert, monkeypatch):
    monkeypatch.setitem(schema.RECORD_KEYS, "Example", "gain=renamed")
    with pytest.raises(TypeError, match=r"\['added'\].*'Example'"):
        convert(record)


def test_keys_and_columns_come_from_the_schema(record, monkeypatch):
    monkeypatch.setitem(schema.RECORD_KEYS, "Example", "gain=renamed -added")
    columns = ["gain", "gain_error", "gain_low", "gain_high"]
    assert schema.to_builtins(record) == {"gain": {"value": 2.0, "error": 0.5, "low": 1.0, "high": 3.0}}
    assert schema.build_frame([record]).column_names == columns
    assert schema.build_frame([], type(record)).column_names == columns
