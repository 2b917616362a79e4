"""The link from the linear predictor of the amount to its mean on the original scale."""

from dataclasses import dataclass
from typing import Self

import numpy as np

_MIN_SKEWNESS = 1.0  # from which positive amounts get the log link
_MAX_EXPONENT = 12.0


@dataclass(frozen=True)
class AmountLink:
    """The mean is `center + scale * (exp(curvature * η) - 1) / curvature`, clipped to the range of the amounts.

    A curvature of 0 is the identity link, and one of `scale / center` the log link. Under either, η is in standard
    deviations of the amount near its mean, so one prior serves both.
    """

    center: float
    scale: float
    curvature: float
    low: float
    high: float

    @classmethod
    def from_amounts(cls, amounts: np.ndarray, weight: np.ndarray) -> Self:
        center = float(np.average(amounts, weights=weight))
        scale = float(np.average((amounts - center) ** 2, weights=weight)) ** 0.5
        skewness = np.average(((amounts - center) / scale) ** 3, weights=weight)
        curvature = scale / center if amounts.min() >= 0 and skewness > _MIN_SKEWNESS else 0.0
        return cls(center, scale, float(curvature), float(amounts.min()), float(amounts.max()))

    def standardize(self, amounts: np.ndarray) -> np.ndarray:
        return (amounts - self.center) / self.scale

    def compute_standardized_mean(self, linear: np.ndarray) -> np.ndarray:
        if not self.curvature:
            return linear
        return (np.exp((linear * self.curvature).clip(-_MAX_EXPONENT, _MAX_EXPONENT)) - 1) / self.curvature

    def compute_mean(self, linear: np.ndarray) -> np.ndarray:
        return (self.center + self.scale * self.compute_standardized_mean(linear)).clip(self.low, self.high)
