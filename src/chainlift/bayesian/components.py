"""The model's additive components, and the loadings through which arms and stages share them."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np


class ComponentType(IntEnum):
    PROGNOSTIC = 0  # acts on every arm
    SHARED_TREATMENT = 1  # on every arm but control, times the arm loading
    ARM_SPECIFIC = 2  # on one arm


@dataclass(frozen=True)
class Component:
    type: ComponentType
    stage: int
    has_stage_loadings: bool  # whether it also acts on the later stages
    pseudo_count: float  # in the prior on its number of basis functions
    arm: int = 0

    def select_blocks(self, blocks: np.ndarray) -> np.ndarray:
        """Return the blocks that cover each row that the component acts on exactly once."""
        has_arm = blocks["arm"] == self.arm if self.type == ComponentType.ARM_SPECIFIC else blocks["arm"] >= self.type
        return blocks[has_arm & (blocks["stage"] == self.stage)]


def list_components(arm_count: int, funnel_count: int, has_amount: bool = False) -> list[Component]:
    """With an amount, its mean and then its log variance are the stages after the `funnel_count` binary ones."""
    prognostic, shared, specific = ComponentType
    stage_count = funnel_count + has_amount
    components = [Component(prognostic, 0, True, 3)]
    if stage_count > 1:
        components += [Component(prognostic, stage, False, 1.5 if stage else 3) for stage in range(stage_count)]
    if arm_count > 1:
        components += [Component(shared, stage, stage == 0, 1 if stage else 1.5) for stage in range(stage_count)]
    for arm in range(1, arm_count) if arm_count > 2 else ():
        stages = sorted({0, max(funnel_count - 1, 0), stage_count - 1})
        components += [Component(specific, stage, stage == 0, 0.3 if stage else 1.5, arm) for stage in stages]
    return components + [Component(prognostic, stage_count, False, 0.5)] * has_amount


# The mean and standard deviation of the normal prior of each parameter vector, and its mean at the amount's stage.
_LOADING_PRIORS = {
    "prognostic_stage_loading": (0.8, 0.4, 0.1),  # the multiplier of a first-stage component at each later stage
    "shared_treatment_stage_loading": (0.2, 0.5, 0.0),
    "arm_specific_stage_loading": (0.5, 0.5, 0.0),
    "arm_loading": (1.0, 0.4, None),  # of each treated arm on the shared treatment components
    "prognostic_interaction": (
        0.0,
        np.nan,
        0.0,
    ),  # per stage: the slope of the treatment effect on prognosis; see below
}
_STAGE_LOADING_NAMES = [f"{component_type.name.lower()}_stage_loading" for component_type in ComponentType]
# The interaction's prior is a mixture: treated arms share control's prognostic output, scale it, or do not follow it.
_INTERACTION_MEANS, _INTERACTION_DEVIATIONS = np.array([[0.0, 0.0, -1.0], [0.05, 0.5, 0.05]])[:, :, None]
_INTERACTION_WEIGHTS = np.array([[1, 0.01, 0.01], [0.5, 0.3, 0.2]])  # at a funnel stage, and at the amount
# The intercepts' prior is a mixture: average effects may be null or large, and proportional to arm loadings or not.
_SHARED_VARIANCES, _ARM_VARIANCES = np.square(np.meshgrid([0.03, 0.2, 0.5, 1.2], [0.02, 0.08, 0.3, 0.8]))


class Loadings:
    """`tensor`, (components, arms, stages), multiplies each component's output in each arm's and stage's predictor."""

    def __init__(
        self, components: list[Component], arm_count: int, funnel_count: int, has_amount: bool = False
    ) -> None:
        self._is_amount = np.arange(funnel_count + has_amount) == funnel_count  # the variance's stage is left out
        by_name = {"arm_loading": np.zeros(arm_count - 1, bool), "prognostic_interaction": self._is_amount}
        self._prior_means = {
            name: np.where(by_name.get(name, self._is_amount[1:]), amount_mean or 0, mean)
            for name, (mean, _, amount_mean) in _LOADING_PRIORS.items()
        }
        self._types = np.array([component.type for component in components])
        self._has_stage_loadings = np.array([component.has_stage_loadings for component in components])
        self._is_prognostic, self._is_shared, is_specific = np.eye(len(ComponentType))[:, self._types, None, None]
        self._arm_indicator = is_specific * np.eye(arm_count)[[component.arm for component in components], :, None]
        self._stage_indicator = np.eye(funnel_count + 2 * has_amount)[[component.stage for component in components]]
        self.set_parameters(self._prior_means)
        # The entries that some value of the parameters makes nonzero.
        self.is_free = self._build_tensor({name: np.ones_like(mean) for name, mean in self.parameters.items()}) != 0

    def set_parameters(self, parameters: dict[str, np.ndarray]) -> None:
        self.parameters, self.tensor = dict(parameters), self._build_tensor(parameters)

    def _build_tensor(self, parameters: dict[str, np.ndarray]) -> np.ndarray:
        by_stage, by_type = self._stage_indicator.copy(), np.array([parameters[name] for name in _STAGE_LOADING_NAMES])
        by_stage[self._has_stage_loadings, 1 : len(self._is_amount)] = by_type[self._types[self._has_stage_loadings]]
        by_arm, interaction = np.concatenate([[0], parameters["arm_loading"]])[:, None], np.zeros(by_stage.shape[1])
        interaction[: len(self._is_amount)] = parameters["prognostic_interaction"]
        # With one treated arm, its loading would only rescale the interaction, and blur the mixture's components.
        prognostic = 1 + (by_arm if len(by_arm) > 2 else np.arange(len(by_arm))[:, None]) * interaction
        return (self._is_prognostic * prognostic + self._is_shared * by_arm + self._arm_indicator) * by_stage[:, None]

    def sample_parameters(
        self, gradient: np.ndarray, hessian: np.ndarray, intercepts: np.ndarray, rng: np.random.Generator
    ) -> None:
        """Sample each parameter vector from its normal conditional, and then `intercepts`, (arms, stages), in place.

        `gradient`, (arms, stages, components + 1), and `hessian` are in the loadings and, last, the intercept.
        Where assignment is targeted, an arm's loadings and intercept are nearly collinear. So the intercept is
        integrated out of the loadings' conditionals, and moves with them.
        """
        intercept_gradient, information = gradient[:, :, -1], hessian[:, :, -1, -1] + 1  # the 1 damps empty cells
        output_means, previous = hessian[:, :, -1, :-1] / information[..., None], self.tensor
        gradient = gradient[..., :-1] - output_means * intercept_gradient[..., None]
        hessian = hessian[..., :-1, :-1] - output_means[..., None] * hessian[..., -1:, :-1]
        for name, (_, deviation, _) in _LOADING_PRIORS.items():
            if not len(current := self.parameters[name]):
                continue
            identity, mean, variances = np.eye(len(current)), self._prior_means[name], np.square([deviation])
            # The tensor is linear in each parameter vector, so finite differences are exact.
            perturbed = np.array([self._build_tensor(self.parameters | {name: current + step}) for step in identity])
            jacobian = (perturbed - self.tensor).transpose(2, 3, 0, 1)
            cross_hessian = jacobian @ hessian
            precision = (cross_hessian @ jacobian.mT).sum(axis=(0, 1))
            score = (jacobian @ gradient[..., None]).sum(axis=(0, 1, 3)) + precision @ (current - mean)
            if name == "prognostic_interaction":
                mean, variances = self._sample_interaction_prior(score, precision.diagonal(), rng)
                score = score - precision @ mean
            sampled = mean + _sample_normal(score, precision + identity / variances, rng)
            self.set_parameters(self.parameters | {name: sampled})
            gradient = gradient - (self.parameters[name] - current) @ cross_hessian
        intercepts -= np.einsum("cas,asc->as", self.tensor - previous, output_means)
        self._sample_intercepts(intercepts, intercept_gradient.clip(-information, information), information, rng)

    def _sample_intercepts(
        self, intercepts: np.ndarray, gradient: np.ndarray, information: np.ndarray, rng: np.random.Generator
    ) -> None:
        """Sample `intercepts` in place. All arrays are (arms, stages)."""
        by_arm = np.concatenate([[0], self.parameters["arm_loading"]])
        shared_covariances = _SHARED_VARIANCES.reshape(-1, 1, 1) * np.outer(by_arm, by_arm)
        arm_covariances = _ARM_VARIANCES.reshape(-1, 1, 1) * np.diag(np.arange(len(by_arm)) > 0)
        prior_precisions = np.linalg.inv(25 + shared_covariances + arm_covariances)
        log_determinants = np.linalg.slogdet(prior_precisions)[1]
        for stage, current in enumerate(intercepts.T):
            score = information[:, stage] * current + gradient[:, stage]
            precisions = prior_precisions + np.diag(information[:, stage])
            quadratic_forms = np.linalg.solve(precisions, score[:, None])[..., 0] @ score
            log_marginals = (quadratic_forms + log_determinants - np.linalg.slogdet(precisions)[1]) / 2
            mixture_index = np.argmax(log_marginals + rng.gumbel(size=len(precisions)))
            current[:] = _sample_normal(score, precisions[mixture_index], rng)

    def _sample_interaction_prior(
        self, score: np.ndarray, precision: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Sample each stage's mixture component, with its interaction integrated out. Return its mean and variance."""
        means, variances = _INTERACTION_MEANS, _INTERACTION_DEVIATIONS**2
        log_marginals = means * (score - precision * means / 2) + np.log(_INTERACTION_WEIGHTS[self._is_amount * 1].T)
        residual_score = score - precision * means
        log_marginals += (residual_score**2 / (precision + 1 / variances) - np.log1p(precision * variances)) / 2
        index = np.argmax(log_marginals + rng.gumbel(size=log_marginals.shape), axis=0)
        return means[index, 0], variances[index, 0]


def _sample_normal(score: np.ndarray, precision: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Sample from the normal distribution with this `precision` whose log density has the gradient `score` at zero."""
    return np.linalg.solve(precision, score + np.linalg.cholesky(precision) @ rng.normal(size=len(score)))
