"""Estimator kind `gaussian`: section 3.1 of González-Hernández et al. (2025).

    log p(x | θ) = −½ (x − μ)ᵀ Σ⁻¹ (x − μ) − ½ log det Σ,

with the mean and covariance of the simulations at the design's node that is nearest to θ.
"""

from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from hpc.errors import BadInput
from reion.inference.estimators.base import Estimator, Member
from reion.inference.whitening import triangular_whitener

RIDGE = 1e-10  # for a summary that is constant at one node


class Gaussian(Estimator):
    """A Gaussian likelihood without a network, for simulations that repeat the nodes of a grid of parameters."""

    linear_in_normal_parameters = True

    @property
    def members(self) -> int:
        return 1

    def member(self, index: int, parameters: int, summaries: int) -> Member:
        return NodeGaussians()

    def check_sets(
        self, continuous: int, has_grid: bool, *, per_node: float | None = None, samplers: Collection[str] = ()
    ) -> None:
        if "nuts" in samplers:
            raise ValueError(
                'estimator.kind = "gaussian" cannot be sampled by "nuts", which needs gradients: '
                "a nearest-node likelihood has none. Allowed samplers: grid, smc, emcee"
            )
        if per_node is not None and not (has_grid and per_node >= 2):
            found = f"sets.estimator has {per_node:.3g} for each" if has_grid else "design.grid is not set"
            raise ValueError(
                'estimator.kind = "gaussian" needs repeated nodes for its covariances: set design.grid, and give '
                f"sets.estimator many simulations for each of its nodes; now {found}"
            )


class NodeGaussians(Member):
    """The sample mean and covariance of the summaries at each of K nodes."""

    nodes: Tensor  # (K, d)
    means: Tensor  # (K, k)
    whiteners: Tensor  # (K, k, k): L⁻¹, where Σ = L Lᵀ

    def __init__(self) -> None:
        super().__init__()
        for name in ("nodes", "means", "whiteners"):
            self.register_buffer(name, torch.empty(0))

    def fit(self, unit: np.ndarray, x: np.ndarray) -> None:
        nodes, node_of_simulation, counts = np.unique(unit, axis=0, return_inverse=True, return_counts=True)
        summaries = x.shape[1]
        if counts.min() < summaries + 2:
            raise BadInput(
                f'estimator.kind = "gaussian" needs repeated nodes, with at least {summaries + 2} simulations each '
                f"for the covariance of {summaries} summaries; the {len(x)} simulations have {len(nodes)} distinct "
                f"parameter sets, and the rarest has {counts.min()}"
            )
        by_node = np.split(x[np.argsort(node_of_simulation, kind="stable")], np.cumsum(counts)[:-1])
        covariances = np.array([np.cov(repeats.T) + RIDGE * np.eye(summaries) for repeats in by_node])
        whiteners = triangular_whitener(covariances)
        means = np.array([repeats.mean(0) for repeats in by_node])
        fitted = {"nodes": nodes, "means": means, "whiteners": whiteners}
        self.load_state_dict({name: torch.from_numpy(values) for name, values in fitted.items()})

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *_: Any) -> None:  # type: ignore[override]
        """Take the buffers whole, since the number of nodes is known only from the saved weights."""
        self.nodes, self.means, self.whiteners = (state[prefix + name] for name in self._buffers)
        self.tree = KDTree(self.nodes.numpy())

    def log_density(self, unit: Tensor, x: Tensor) -> Tensor:
        node = torch.as_tensor(self.tree.query(unit.cpu().numpy())[1], device=x.device)
        # Many points of one observation share a node; each such pair is worked out once.
        new_observation = torch.cat([torch.ones_like(node[:1]), (x[1:] != x[:-1]).any(1)])
        pairs, pair_of_point = ((new_observation.cumsum(0) - 1) * len(self.nodes) + node).unique(return_inverse=True)
        observations, nodes = x[new_observation.bool()][pairs // len(self.nodes)], pairs % len(self.nodes)
        whiteners = self.whiteners[nodes]
        residuals = whiteners @ (observations - self.means[nodes])[..., None]
        log_determinants = whiteners.diagonal(dim1=1, dim2=2).log().sum(1)
        return (log_determinants - residuals.square().sum((1, 2)) / 2)[pair_of_point].float()
