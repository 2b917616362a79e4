"""The parameters that several commands share."""

from typing import Annotated

from cyclopts import Parameter

from chainlift.registry import MODELS

Data = Annotated[str, Parameter(help="A CSV, TSV, Parquet or xlsx file, or a directory or glob of them.")]
Files = Annotated[str, Parameter(name="[MODEL] DATA", help="A model file, unless --scores replaces it; and the data.")]
ModelName = Annotated[str, Parameter(help=f"A model file whose settings to use, or one of: {', '.join(MODELS)}.")]
Settings = Annotated[
    tuple[str, ...], Parameter(name="--set", help="NAME=VALUE, a setting of the model. Repeat it for each.")
]
Ray = Annotated[
    str | None, Parameter(help="Work on Ray. Alone, it starts a cluster on this machine; HOST:PORT or auto joins one.")
]
Json = Annotated[bool, Parameter(help="Print JSON.")]
Segment = Annotated[
    tuple[str, ...],
    Parameter(help="Columns from before the offer. Effects and gain are measured in each of their groups."),
]
Reasons = Annotated[
    int, Parameter(help="How many features to name in the send list, of those that move each offer's uplift most.")
]
