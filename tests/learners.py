"""Fast models for the tests of workflows."""

from interval_coverage import QuickLearner

from chainlift.models.base import FunnelModel


class SharedValueLearner(QuickLearner):
    """A ridge regression for the funnel, with the value model that the library's estimators share."""

    learn_value = FunnelModel.learn_value
