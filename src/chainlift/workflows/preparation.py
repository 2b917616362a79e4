"""What a workflow starts from: the configuration of its call, and its experiment prepared for estimation."""

import os
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from datetime import date
from functools import cached_property
from typing import Any

import numpy as np

from chainlift.causal.design import determine_design
from chainlift.causal.diagnostics.post_treatment import check_pre_treatment_columns
from chainlift.causal.evaluation_set import EvaluationSet
from chainlift.causal.experiment import Experiment, read_experiment
from chainlift.causal.outcome_model import estimate_scores
from chainlift.config import options
from chainlift.errors import DataError
from chainlift.io.reading import read_table
from chainlift.io.table import Table
from chainlift.parallel.context import ExecutionContext, get_execution_context
from chainlift.policy.constraints import Constraints, build_constraints
from chainlift.policy.costs import build_cost_model
from chainlift.policy.repeated_ids import Repeats, detect_repeats
from chainlift.stats.potential_outcomes import Outcomes
from chainlift.workflows.subsampling import select_evaluation_set


@dataclass(frozen=True)
class Config:
    """The parsed options of one call. A group that the function does not accept keeps its defaults."""

    seed: int
    context: ExecutionContext
    roles: options.Roles = field(default_factory=options.Roles)
    money: options.Money = field(default_factory=options.Money)
    limits: options.Limits = field(default_factory=options.Limits)
    external_scores: options.Scores = field(default_factory=options.Scores)
    search: options.SearchOptions = field(default_factory=options.SearchOptions)
    parsing: options.ParseOptions = field(default_factory=options.ParseOptions)

    def read_table(self, data: Any) -> Table:
        return read_table(data, **vars(self.parsing)) if isinstance(data, str | os.PathLike) else Table.from_data(data)

    def reject_arm_options(self, **arguments: object) -> None:
        """Raise DataError if an option or one of `arguments` needs a treatment. Worth and margin also serve `rank`."""
        groups = replace(self.money, worth=(), margin=None), self.limits, self.external_scores
        given = [item.name for group in groups for item in fields(group) if vars(group)[item.name] != item.default]
        if given := given + [name for name, value in arguments.items() if value is not None]:
            raise DataError(
                f"--{given[0].replace('_', '-')} is for choosing among arms, and without a treatment there are none. "
                "Omit it, or pass --treatment and --control."
            )


def parse_config(keywords: Mapping[str, Any], *groups: type, name_campaign: bool = False) -> Config:
    """Parse `keywords` into the seed, `groups` and `ParseOptions`. `name_campaign` salts draws that nothing fixes."""
    names = {item.type: item.name for item in fields(Config)}
    seed_options, *parsed = options.parse_options(keywords, options.SeedOptions, *groups, options.ParseOptions)
    config = Config(seed_options.seed or 0, get_execution_context(), **{names[type(group)]: group for group in parsed})
    limits = config.limits
    if name_campaign and seed_options.seed is None and not limits.campaign and (limits.holdout or limits.explore):
        return replace(config, limits=replace(limits, campaign=f"{date.today()}-{secrets.token_hex(4)}"))
    return config


@dataclass(frozen=True, kw_only=True)
class Analysis(EvaluationSet):
    """An evaluation set, with the configuration of its call and its doubly robust scores."""

    config: Config

    @cached_property
    def scores(self) -> Outcomes:
        return estimate_scores(self, self.config.seed, self.config.context)[0]

    def fit_outcome_model(self, excluded: np.ndarray | None = None) -> Outcomes:
        """Set `scores` from an outcome model that ignores the rows in the mask `excluded`; return its predictions."""
        vars(self)["scores"], predictions = estimate_scores(self, self.config.seed, self.config.context, excluded)
        return predictions

    def build_constraints(self, allowed: np.ndarray | None = None, repeats: Repeats | None = None) -> Constraints:
        """Return the constraints for all the experiment's rows. `allowed`, (rows, arms), restricts the arms further."""
        experiment, money, limits, seed = self.experiment, self.config.money, self.config.limits, self.config.seed
        allowed = experiment.offerable if allowed is None else experiment.offerable & allowed
        table, repeats = experiment.table, repeats or detect_repeats(experiment)
        constraints = build_constraints(table, experiment.roles, experiment.arms, money, limits, allowed, seed, repeats)
        remedy = "Give amounts that hold under any arm and outcome; for revenue at the last stage, use --value."
        check_pre_treatment_columns(experiment, constraints.cost_model.columns, seed, remedy)
        return constraints

    def validate_options(self, **arguments: object) -> None:
        """Raise DataError for invalid options before any long fit, in a workflow that makes no plan."""
        experiment, money = self.experiment, self.config.money
        if len(experiment.arms) == 1:
            self.config.reject_arm_options(**arguments)
            build_cost_model(money, experiment.table, experiment.arms, experiment.stages, bool(experiment.roles.value))
        elif money != options.Money():
            self.build_constraints()


def prepare_analysis(data: Any, config: Config, allow_unresolved: bool = False) -> Analysis:
    """Read `data` unless it is an `Experiment`, determine its design, and select the rows to evaluate on."""
    experiment = data if isinstance(data, Experiment) else read_experiment(config.read_table(data), config.roles)
    experiment = determine_design(experiment, config.seed, config.context, allow_unresolved=allow_unresolved)
    return Analysis(**vars(select_evaluation_set(experiment, config.seed, config.limits.assign_by)), config=config)
