"""The base classes of all estimators, from which a plug-in derives too.

An `Estimator` holds the settings of the config's [estimator] table and builds `Member`s, the torch modules that are
fitted. Splitting the simulations, scaling the summaries, training, saving and sampling are all done for it.

Parameters come as points `unit` of the unit cube. Its coordinates are the prior's quantiles, so the prior is uniform
there, and a likelihood, a likelihood ratio and a posterior all have the same shape.
"""

from abc import abstractmethod
from collections.abc import Collection
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from hpc.errors import BadInput
from hpc.settings import Settings
from hpc.streams import Key
from hpc.training import Data, Recipe

# Arguments for sbi's builders: the inputs are scaled before a network sees them.
UNSCALED: dict[str, Any] = {"z_score_theta": "none", "z_score_x": "none"}


class Member(nn.Module):
    """One model of an ensemble, which scores parameters against summaries.

    Only `log_density` has to be written. In every method, `unit` (M, d) are points of the unit cube and `x` (M, k)
    are their summaries, scaled to mean 0 and variance 1. Only the state dict is saved, so whatever is fitted has to be
    a parameter or a buffer. This member learns a Gaussian likelihood whose mean is linear in the parameters:

    >>> class LinearGaussian(Member):
    ...     def __init__(self, parameters, summaries):
    ...         super().__init__()
    ...         self.mean, self.log_sigma = nn.Linear(parameters, summaries), nn.Parameter(torch.zeros(summaries))
    ...
    ...     def log_density(self, unit, x):
    ...         return torch.distributions.Normal(self.mean(unit), self.log_sigma.exp()).log_prob(x).sum(1)
    >>> LinearGaussian(2, 3).log_density(torch.rand(5, 2), torch.randn(5, 3)).shape
    torch.Size([5])
    """

    # An optional part with a `loss` of its own, which is trained first and then kept fixed. Because it is quick to
    # train, it also decides which reduction of the data the member gets.
    first_stage: nn.Module | None

    def __init__(self) -> None:
        super().__init__()
        self.first_stage = None

    def log_density(self, unit: Tensor, x: Tensor) -> Tensor:
        """Return the log posterior (M,) of each point given its summaries, up to a term that depends on `x` alone."""
        raise NotImplementedError

    def loss(self, unit: Tensor, x: Tensor) -> Tensor:
        """Return the mean loss of a batch of simulations. The default is right for a normalised density."""
        return -self.log_density(unit, x).mean()

    def adapt(self, unit: np.ndarray, x: np.ndarray) -> None:
        """Set, from the training simulations, whatever stays fixed during training, such as a linear fit."""

    def fit(self, unit: np.ndarray, x: np.ndarray) -> None:
        """Fit the member to all simulations. This is called in place of training if the estimator is not `Neural`."""
        if type(self).adapt is Member.adapt:
            raise BadInput(
                f"{type(self).__name__} would be used without being fitted: give it a method `fit(unit, x)`, "
                "or derive its estimator from `Neural`, whose members are trained on their `loss`"
            )

    def finish(self, data: Data, key: Key) -> None:
        """Do any work that follows training. `data` loads batches (unit, x), and `key` seeds random numbers."""

    def draw(self, x: Tensor) -> tuple[Tensor, float]:
        """Draw one point (M, d) from the posterior of each of `x`. Only needed if the estimator `draws_directly`.

        Returns:
            The points, with NaN for any that fell outside the cube, and the log of the integral that
            exp(`log_density`) would have if none fell outside. That is 0 for a normalised density.
        """
        raise NotImplementedError


class Estimator(Settings):
    """The settings of one method of inference, which builds the models that are fitted.

    Each field of a subclass is a setting in the [estimator] table. Derive from `Neural` if the members are trained by
    gradient descent. Otherwise derive from this class, write `members` and `member`, and give the members a `fit`.

    Attributes:
        kind: the name by which the config chooses this estimator.
        label: its name in tables, if that is not its kind.
        whiten: whether the summaries are decorrelated as well as standardised.
        learns_the_prior: set this if the members model the posterior itself, which takes the spread of the training
            simulations for the prior. Simulations that are not drawn from the prior are then refused.
        linear_in_normal_parameters: set this to get each parameter with a normal prior as a coordinate that is linear
            in it, and not as its quantile. That is more accurate in the prior's tails (see `coordinates.py`), but
            `learns_the_prior` then has to be right, or the prior is counted twice.
    """

    kind: str
    label: str = ""
    whiten: bool = True

    learns_the_prior: ClassVar[bool] = False
    linear_in_normal_parameters: ClassVar[bool] = False

    @property
    @abstractmethod
    def members(self) -> int:
        """The number of members, each of which is fitted on its own."""

    @abstractmethod
    def member(self, index: int, parameters: int, summaries: int) -> Member:
        """Build member number `index`, unfitted, for this many parameters d and summaries k."""

    @property
    def training_set(self) -> str:
        """The name of the set of simulations that the members are fitted to."""
        return "estimator"

    @property
    def draws_directly(self) -> bool:
        """Whether the members have `draw`, so that no other sampler is needed."""
        return False

    @property
    def first_stage_recipe(self) -> Recipe | None:
        """How the members' `first_stage` is trained, if they have one."""
        return None

    def check_sets(
        self, continuous: int, has_grid: bool, *, per_node: float | None = None, samplers: Collection[str] = ()
    ) -> None:
        """Raise a ValueError that starts with a setting's name if the planned run does not suit this estimator.

        Args:
            continuous: the number of simulations in `sets.continuous`.
            has_grid: whether `design.grid` is set.
            per_node: the number of simulations in `sets.estimator` for each node of that grid. It is None if the
                design does not choose the parameters, as when they come from the user's table.
            samplers: the names of all samplers that will draw from this estimator's posteriors.
        """

    def training_summaries(self, x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return the scaled summaries (N, k) as the members should see them in training; by default, unchanged."""
        return x


class Neural(Estimator):
    """An estimator whose members are networks, each trained on its `loss`. A subclass only has to write `member`.

    Example::

        class Linear(Neural):
            def member(self, index, parameters, summaries):
                return LinearGaussian(parameters, summaries)  # the example of `Member`

    Attributes:
        ensemble: the number of networks, which differ in their random seeds.
        trained_on: the set of simulations to train on.
        hidden: the width of the hidden layers.
        training: the optimiser's settings and the rule for stopping.
    """

    ensemble: int = Field(1, ge=1, le=100)
    trained_on: Literal["estimator", "continuous"] = "estimator"
    hidden: int = Field(50, ge=1, le=4096)
    training: Recipe = Recipe(
        learning_rate=0.01,
        weight_decay=0.03,
        batch_size="auto",
        epochs=40,
        patience=10,
        schedule="cosine",
        average_epochs=2.0,
        clip_norm=5.0,
    )

    @property
    def members(self) -> int:
        return self.ensemble

    @property
    def training_set(self) -> str:
        return self.trained_on

    def check_sets(
        self, continuous: int, has_grid: bool, *, per_node: float | None = None, samplers: Collection[str] = ()
    ) -> None:
        if self.trained_on == "continuous" and not continuous:
            raise ValueError('estimator.trained_on = "continuous" needs simulations in sets.continuous, which is 0')


def standardised(unit: Tensor) -> Tensor:
    """Shift and scale points of the unit cube so that uniform ones have mean 0 and variance 1."""
    return (unit - 0.5) * 12**0.5


def example_batch(parameters: int, summaries: int) -> tuple[Tensor, Tensor]:
    """Make a batch of parameters and summaries, from which sbi's builders read the sizes of a network."""
    return torch.randn(8, parameters), torch.randn(8, summaries)
