"""The names under which model files store a network's shape and weights. They are part of the file format."""

# Stored key: field of `Shape`.
SHAPE_FIELDS = {"numbers": "numeric_count", "levels": "cardinalities", "arms": "arm_count", "stages": "stage_count"}

# Attribute of a torch module: stored name. Any other is stored as it is spelled, so add a line when renaming one.
_WEIGHT_NAMES = {
    "arm_bias": "shifts",
    "arm_decoder": "arm",
    "arm_embedding": "arms",
    "arm_encoder": "guess_arm",
    "auxiliary_heads": "guides",
    "base_logit": "start",
    "category_embedding": "levels",
    "feature_decoder": "features",
    "feature_score": "field_score",
    "first_layer": "first",
    "intervention_head": "group",
    "latent_encoder": "guess_traits",
    "missing_embedding": "gap",
    "numeric_weight": "slope",
    "outcome_decoder": "outcome",
    "outcome_encoder": "guess_outcome",
    "output_layer": "last",
    "output_projection": "project",
    "remaining_layers": "rest",
    "second_layer": "second",
    "task_embedding": "tasks",
    "uplift": "lift",
}


def get_stored_name(state_key: str) -> str:
    """Return the stored name of a key of `state_dict()`."""
    return ".".join(_WEIGHT_NAMES.get(attribute, attribute) for attribute in state_key.split("."))
