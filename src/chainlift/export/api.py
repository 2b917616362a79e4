"""The public entry point, which checks for the `export` extra before it imports any of its packages."""

from chainlift.errors import require_extra
from chainlift.files import StrPath, check_output_paths
from chainlift.models.base import FunnelModel
from chainlift.persistence.archive import load


def to_onnx(model: FunnelModel | StrPath, path: StrPath) -> float:
    """Write a model as one ONNX file from raw columns to the funnel (rows, arms, stages). Needs the extra `export`.

    Args:
        model: A fitted estimator, or the path of a model file.
        path: The output file. It is written only if its predictions on synthetic rows match the model's.

    Returns:
        The maximum absolute difference between those predictions.

    >>> to_onnx("model.chainlift", "model.onnx")
    """
    require_extra("export", "onnx", "onnxruntime", "onnxscript")
    from chainlift.export.model import export_model

    if not isinstance(model, FunnelModel):
        check_output_paths([path], [model])
        model = load(model)
    return export_model(model, path)
