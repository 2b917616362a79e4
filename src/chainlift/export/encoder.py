"""The feature encoder as ONNX nodes, from one input for each column to the float32 feature matrix."""

import unicodedata
from collections.abc import Sequence

import numpy as np

from chainlift.data.encoder import CategoricalFeature, Encoder, NumericFeature, transform_numbers
from chainlift.export.graph import ML_DOMAIN, GraphBuilder
from chainlift.export.runtime import ISO_DATE, ROW_COUNT_INPUT, get_input_dtype, get_input_name
from chainlift.export.tracing import to_tensor, trace_tensor
from chainlift.io.strings import normalize_label

_PADDING_TOKEN = "\x1f"  # pads a label to a fixed number of tokens; no normalized label contains it


def add_encoder(graph: GraphBuilder, encoder: Encoder) -> str:
    """Return the matrix (rows, features). A model without features has one input, which gives only the row count."""
    if not encoder.features:
        shape = graph.add_node("Shape", _to_matrix(graph, graph.add_input(ROW_COUNT_INPUT, np.float64), 1))
        return graph.add_node("Expand", graph.add_constant(np.float32(0)), shape)
    for feature in encoder.features:
        graph.add_input(get_input_name(feature.name), get_input_dtype(feature.kind))
    blocks = [_encode_numbers(graph, encoder.numbers)] if encoder.numbers else []
    blocks += [_encode_categories(graph, encoder.categories)] if encoder.categories else []
    return graph.concatenate(blocks, axis=1)


def _concatenate_inputs(graph: GraphBuilder, features: Sequence[NumericFeature | CategoricalFeature]) -> str:
    """Return the columns as one vector, so that one chain of nodes processes them all."""
    return graph.concatenate([get_input_name(feature.name) for feature in features], axis=0)


def _to_matrix(graph: GraphBuilder, vector: str, column_count: int) -> str:
    return graph.add_node("Transpose", graph.add_node("Reshape", vector, graph.add_constant([column_count, -1])))


def _encode_numbers(graph: GraphBuilder, features: Sequence[NumericFeature]) -> str:
    dates = [feature for feature in features if feature.kind == "date"]
    numbers = [feature for feature in features if feature.kind != "date"]
    vectors = [_concatenate_inputs(graph, numbers)] if numbers else []
    vectors += [_parse_dates(graph, _concatenate_inputs(graph, dates))] if dates else []
    values = trace_tensor(graph, _to_matrix(graph, graph.concatenate(vectors, axis=0), len(features)), [len(features)])
    values = values[:, np.argsort(np.argsort([feature.kind == "date" for feature in features], kind="stable"))]
    encoded = transform_numbers(values, *np.array([feature.constants for feature in features]).T)
    return graph.cast(to_tensor(encoded), np.float32)


def _parse_dates(graph: GraphBuilder, text: str) -> str:
    """Convert ISO 8601 text to days since 1970. Empty text is a missing value, and invalid text fails the run."""

    def split_text(text: str, delimiter: str, default: str) -> str:
        """`default` supplies the substrings that `text` lacks."""
        terminated = graph.add_node("StringConcat", text, graph.add_constant(delimiter))
        padded = graph.add_node("StringConcat", terminated, default)
        return graph.add_node("StringSplit", padded, delimiter=delimiter, output_count=2)

    def partition_text(text: str, delimiter: str, default: str) -> tuple[str, str]:
        substrings = split_text(text, delimiter, default)
        return graph.gather_columns(substrings, 0), graph.gather_columns(substrings, 1)

    def parse_triple(text: str, delimiter: str) -> np.ndarray:
        substrings = graph.gather_columns(split_text(text, delimiter, graph.add_constant(f"0{delimiter}0")), [0, 1, 2])
        node_name = f"{graph.generate_name()}: dates must be empty, or as in 2026-03-31 or 2026-03-31T14:00:00+02:00"
        return trace_tensor(graph, graph.cast(substrings, np.float64, name=node_name), [3])

    zero = graph.add_constant("0")
    is_missing = graph.add_node("Equal", text, graph.add_constant(""))
    fallback = graph.add_node("Where", is_missing, graph.add_constant("nan"), graph.add_constant("unreadable"))
    text = graph.add_node("Where", graph.add_node("RegexFullMatch", text, pattern=ISO_DATE), text, fallback)
    before_space, after_space = partition_text(text, " ", zero)
    date, time = partition_text(before_space, "T", after_space)
    time, east_offset = partition_text(partition_text(time, "Z", zero)[0], "+", zero)
    time, west_offset = partition_text(time, "-", zero)
    utc_time = parse_triple(time, ":") - parse_triple(east_offset, ":") + parse_triple(west_offset, ":")
    time_seconds = utc_time * [3600, 60, 1]
    year, month, day = np.split(parse_triple(date, "-"), 3, axis=1)
    # Years start in March, so that a leap day ends its year.
    year_shift = np.floor((month - 3) / 12)
    year, month = year + year_shift, month - 3 - 12 * year_shift
    leap_days = np.floor(year / [4, 100, 400]) * [1, -1, 1]
    days = 365 * year + np.floor((153 * month + 2) / 5) + day - 719_469
    seconds = np.concatenate([86_400 * np.concatenate([days, leap_days], axis=1), time_seconds], axis=1)
    total = graph.add_node("ReduceSum", to_tensor(seconds), graph.add_constant([1]), keepdims=0)
    return graph.add_node("Div", total, graph.add_constant(86_400.0))


def _encode_categories(graph: GraphBuilder, features: Sequence[CategoricalFeature]) -> str:
    """Look up a label by its column index and its first tokens, in lower case, each followed by one space."""
    variants = [
        (column, [token for token in text.encode().lower().decode().split(" ") if token], code)
        for column, feature in enumerate(features)
        for code, level in enumerate(feature.levels, 1)
        for text in _list_variants(level)
    ]
    # At least one token more than any level has, so that a longer label matches none.
    depth = max((len(tokens) for _, tokens, _ in variants), default=0).bit_length()
    width, padding = 2**depth, [_PADDING_TOKEN] * 2**depth
    codes = {" ".join([str(column), *(tokens + padding)[:width], ""]): float(code) for column, tokens, code in variants}
    codes[""] = 0.0  # no label has this key, but the operator requires at least one

    # The locale "C" lowers only A to Z, but it is the only one that every machine has.
    text = _concatenate_inputs(graph, features)
    text = graph.add_node("StringNormalizer", text, case_change_action="LOWER", locale="C")
    text = graph.add_node("StringConcat", text, graph.add_constant(f" {_PADDING_TOKEN}" * width))
    tokens = graph.gather_columns(graph.add_node("StringSplit", text, maxsplit=width, output_count=2), np.arange(width))
    tokens = graph.add_node("StringConcat", tokens, graph.add_constant(" "))
    for step in range(depth):
        pairs = np.arange(width >> step).reshape(-1, 2).T
        tokens = graph.add_node("StringConcat", *(graph.gather_columns(tokens, indices) for indices in pairs))
    prefixes = graph.add_constant([f"{column} " for column in range(len(features))])
    keys = graph.add_node("StringConcat", prefixes, _to_matrix(graph, tokens, len(features)))
    mapping: dict = {"keys_strings": list(codes), "values_floats": list(codes.values()), "default_float": 0.0}
    return graph.add_node("LabelEncoder", keys, domain=ML_DOMAIN, **mapping)


def _list_variants(level: str) -> list[str]:
    """Return the common strings that `normalize_label` maps to `level`, which ONNX Runtime cannot normalize itself."""
    key = normalize_label(level)
    cases = (key, level, level.lower(), level.upper(), level.title(), level.capitalize(), f"{key}.0")
    forms = (unicodedata.normalize(form, text) for text in cases for form in ("NFC", "NFD"))
    return [text for text in dict.fromkeys([key, level, *forms]) if text == key or normalize_label(text) == key]
