"""The public functions. Each parses its keywords into the configuration, and calls one workflow.

`expand_options` adds the descriptions of the options, and of the parameters that several functions share.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Unpack

import pyarrow as pa

from chainlift import keywords
from chainlift.config.options import Limits, Money, Roles, Scores, SearchOptions
from chainlift.config.signatures import expand_options
from chainlift.config.validation import convert_value
from chainlift.config.values import parse_strings
from chainlift.errors import DataError
from chainlift.files import StrPath, record_input_paths
from chainlift.keywords import Columns, Settings
from chainlift.models.base import DEFAULT_LEVEL, FunnelModel
from chainlift.registry import DEFAULT_MODEL
from chainlift.results.audit import Audit
from chainlift.results.comparison import Comparison
from chainlift.results.evaluation import Evaluation
from chainlift.results.funnel_evaluation import FunnelEvaluation
from chainlift.results.readout import Readout
from chainlift.results.run import FunnelRun, Run
from chainlift.results.send_list import SendList
from chainlift.results.tuning import Tuning
from chainlift.workflows.audit import build_audit
from chainlift.workflows.compare import compare_models
from chainlift.workflows.evaluate import calibrate_model, evaluate_model
from chainlift.workflows.fit import fit_model
from chainlift.workflows.model_selection import Model, create_model, load_model
from chainlift.workflows.plan import plan_customers
from chainlift.workflows.preparation import parse_config, prepare_analysis
from chainlift.workflows.rank import rank_requests
from chainlift.workflows.readout import compare_policies
from chainlift.workflows.run import run_workflow
from chainlift.workflows.score import Scorer, score_batches
from chainlift.workflows.tune import tune_model


@expand_options
def audit(data: Any, **options: Unpack[keywords.AuditKeywords]) -> Audit:
    """Report what was read, each arm's average effect, and any problems with the design.

    >>> chainlift.audit(data, treatment="offer", control="none", funnel="order").findings
    """
    return build_audit(prepare_analysis(data, parse_config(options, Roles), allow_unresolved=True))


@expand_options
def run(
    data: Any,
    *,
    model: Model = DEFAULT_MODEL,
    settings: Settings = (),
    customers: Any = None,
    segment: Columns = (),
    reasons: int = 0,
    **options: Unpack[keywords.RunKeywords],
) -> Run | FunnelRun:
    """Evaluate a plan on held-out rows, refit the model on all rows, and assign an arm to each customer.

    Without `treatment` there is no plan, and each stage's predictions are evaluated.

    Args:
        customers: The rows to plan for, with the same features. By default, `data`.

    >>> chainlift.run(data, treatment="offer", control="none", funnel="order", cost={"coupon_a": 0.4}, budget=500)
    """
    config = parse_config(options, Roles, Money, Limits, name_campaign=True)
    result = run_workflow(
        data,
        create_model(model, config.seed, settings),
        customers,
        parse_strings(segment),
        convert_value(reasons, int, "--reasons"),
        config,
    )
    return record_input_paths(result, data, customers, model)


@expand_options
def fit(
    data: Any, *, model: Model = DEFAULT_MODEL, settings: Settings = (), **options: Unpack[keywords.FitKeywords]
) -> FunnelModel:
    """Fit a model on all rows, and calibrate its uplift on held-out predictions. It stores the roles and money.

    >>> chainlift.fit(data, treatment="offer", control="none", funnel="order").predict(data)  # (rows, arms - 1)
    """
    config = parse_config(options, Roles, Money)
    return record_input_paths(fit_model(data, create_model(model, config.seed, settings), config), data, model)


@expand_options
def compare(
    data: Any, *, models: Mapping[str, Model] | Iterable[Model] | str = (), **options: Unpack[keywords.RunKeywords]
) -> Comparison | FunnelEvaluation:
    """Evaluate models on the same held-out rows, and test their differences for significance.

    Args:
        models: Names, model files or estimators. A dict gives each a display name.

    >>> chainlift.compare(data, models=["auto", "t-learner"], treatment="offer", control="none", funnel="order")
    """
    config = parse_config(options, Roles, Money, Limits)
    sources = models.values() if isinstance(models, Mapping) else models if isinstance(models, list | tuple) else ()
    return record_input_paths(compare_models(data, models, config), data, models, *sources)


@expand_options
def tune(
    data: Any,
    *,
    model: Model = DEFAULT_MODEL,
    settings: Settings = (),
    folder: StrPath | None = None,
    **options: Unpack[keywords.TuneKeywords],
) -> Tuning:
    """Search a model's hyperparameters, and refit the best on all rows. Requires the extra `tune`.

    Args:
        settings: Settings to fix, which are not searched.
        folder: The directory that stores the trials, from which the same call resumes.

    >>> chainlift.tune(data, model="t-learner", trials=10, treatment="offer", control="none", funnel="order").model
    """
    config = parse_config(options, Roles, SearchOptions, Money)
    return record_input_paths(tune_model(data, model, settings, folder, config), data, model)


@expand_options
def score(
    model: Model,
    data: Any,
    *,
    keep: Columns = (),
    intervals: bool = False,
    level: float | None = None,
    reasons: int = 0,
    **options: Unpack[keywords.ParseKeywords],
) -> pa.Table:
    """Return a row for each input row: its id, `keep`, p_<stage>_<arm>, uplift_<stage>_<arm> and value_<arm>.

    Args:
        model: A fitted estimator or a model file.
        data: A path or a table with the model's features.
        keep: Columns to copy beside the id.
        intervals: Add uplift_value_<arm>, and each uplift's bounds with the suffixes _low and _high. It needs `Auto`.
        level: The probability that such an interval holds the true uplift. 0.9 by default.
        reasons: Add reason_1_<arm> and so on: this many features that move each row's uplift most.

    >>> chainlift.score("model.chainlift", "customers.csv").to_pandas()
    """
    return pa.concat_tables(
        score_in_batches(model, data, keep=keep, intervals=intervals, level=level, reasons=reasons, **options)
    )


@expand_options
def score_in_batches(
    model: Model,
    data: Any,
    *,
    keep: Columns = (),
    intervals: bool = False,
    level: float | None = None,
    reasons: int = 0,
    **options: Unpack[keywords.ParseKeywords],
) -> Iterator[pa.Table]:
    """Return the table of `score` in batches of rows."""
    if convert_value(intervals, bool, "--intervals"):
        level = DEFAULT_LEVEL if level is None else convert_value(level, float, "--level")
    elif level is not None:
        raise DataError(f"--level is {level}, but applies only to intervals. Omit it, or pass --intervals.")
    scorer = Scorer(load_model(model).fitted, parse_strings(keep), level, convert_value(reasons, int, "--reasons"))
    return score_batches(scorer, data, parse_config(options))


@expand_options
def rank(
    model: Model,
    data: Any,
    *,
    request: str,
    temperature: float = 0.0,
    keep: Columns = (),
    **options: Unpack[keywords.RankKeywords],
) -> pa.Table:
    """Rank each request's candidates by expected value, and choose one. `worth` and `margin` override the model's.

    The result has a row for each input row, with expected_value, rank, chosen and propensity (of being chosen).

    Args:
        model: A fitted estimator or a model file, without a treatment.
        data: A path or a table with one row for each candidate.
        request: The column that identifies each row's request.
        temperature: 0 chooses the best. Above 0, odds are the expected value to the power 1 / temperature.
        keep: Columns to copy beside the request and the id.

    >>> chainlift.rank(model, candidates, request="slot", worth={"click": "@bid"})
    """
    config = parse_config(options, Money)
    return rank_requests(load_model(model).fitted, data, request, parse_strings(keep), temperature, config)


@expand_options
def evaluate(
    model: Model | None,
    data: Any,
    *,
    policy: str | None = None,
    segment: Columns = (),
    **options: Unpack[keywords.EvaluateKeywords],
) -> Evaluation | FunnelEvaluation:
    """Estimate what a plan would have earned on an experiment that its model was not fitted on.

    For a model without a treatment, each stage's predictions are evaluated.

    Args:
        model: A fitted estimator or a model file, which supplies the roles and money; or None.
        policy: A column of assigned arms. Like `scores`, it replaces the model or is compared with it.

    >>> chainlift.evaluate("model.chainlift", "later.csv", budget=500).plan.gain
    """
    config = parse_config(options, Roles, Money, Limits, Scores)
    result = evaluate_model(None if model is None else load_model(model), data, policy, parse_strings(segment), config)
    return record_input_paths(result, model, data)


@expand_options
def calibrate(model: Model, data: Any, **options: Unpack[keywords.AuditKeywords]) -> FunnelModel:
    """Return a copy of the model, with its uplift calibrated on an experiment that it was not fitted on.

    Args:
        model: A fitted estimator or a model file.

    >>> chainlift.calibrate("model.chainlift", "later.csv").save("calibrated.chainlift")
    """
    config = parse_config(options, Roles)
    return record_input_paths(calibrate_model(load_model(model), data, config), model, data)


@expand_options
def plan(
    model: Model | None,
    data: Any,
    *,
    id: str | None = None,
    control: str | float | None = None,
    reasons: int = 0,
    **options: Unpack[keywords.PlanKeywords],
) -> SendList:
    """Assign an arm to each customer. Any money that is given overrides the model's.

    Args:
        model: A fitted estimator or a model file; or None, with `scores`.
        data: A path or a table with one row for each customer.
        id: The column that identifies each customer. By default, the model's.
        control: With `scores`, the name of the arm that they are measured from.

    >>> chainlift.plan(model, customers, budget=500, holdout=0.1).table  # one row for each input row
    """
    config = parse_config(options, Money, Limits, Scores, name_campaign=True)
    return record_input_paths(
        plan_customers(model, data, id, control, convert_value(reasons, int, "--reasons"), config), model, data
    )


@expand_options
def readout(data: Any, *, arm: str | None = None, **options: Unpack[keywords.FitKeywords]) -> Readout:
    """Compare the policies of a finished A/B test. `treatment` names each row's policy, and `control` the baseline.

    Args:
        arm: The column of offers given. With it, costs are per offer; without it, per policy.

    >>> chainlift.readout(data, treatment="policy", control="current", funnel="order")
    """
    return compare_policies(data, arm, parse_config(options, Roles, Money))
