"""Fitting an estimator's members, and stacking them into one log density."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hpc.devices import CPU
from hpc.training import History, Trainer
from hpc.weights import flatten_state, under_prefix
from reion.inference.estimators.base import Estimator, Neural
from reion.inference.estimators.coordinates import Coordinates
from reion.inference.estimators.preparation import Preparation, prepare
from reion.inference.estimators.reduction.inputs import Reduction
from reion.inference.estimators.scaler import Scaler
from reion.inference.prior import Prior
from reion.inference.samplers.base import LogDensity

Weights = dict[str, Tensor]


def fit_prepared(
    prepared: Preparation,
    index: int,
    checkpoint: Path | None = None,
    on_epoch: Callable[[History], None] = lambda history: None,
) -> tuple[Weights, History]:
    """Fit member number `index` on this process, and return its weights and its losses by epoch.

    The weights hold all that `Ensemble` needs. All members of one preparation have the same split and inputs, so their
    losses can be compared. Training resumes from the `checkpoint` file if there is one, and calls `on_epoch` after each
    epoch.
    """
    estimator, member, history = prepared.estimator, prepared.new_member(index), History()
    if isinstance(estimator, Neural):
        key, data = (prepared.seed, "member", index), prepared.data()
        history = Trainer(member, data, estimator.training, key, checkpoint=checkpoint).run(on_epoch)
        member.finish(data, key)
    else:
        member.fit(prepared.unit, prepared.x)
    state = {
        "member": member.state_dict(),
        **prepared.scaler._asdict(),
        "loss": np.float32(min(history.validation, default=0.0)),
        "reduction": prepared.reduction.arrays() if prepared.reduction else {},
        "coordinates": {} if prepared.coordinates.are_quantiles else prepared.coordinates._asdict(),
    }
    return {name: torch.as_tensor(values).clone() for name, values in flatten_state(state).items()}, history


def fit_member(
    estimator: Estimator,
    index: int,
    seed: int,
    unit: np.ndarray,
    summaries: np.ndarray,
    groups: np.ndarray,
    device: torch.device = CPU,
    on_epoch: Callable[[History], None] = lambda history: None,
    prior: Prior | None = None,
) -> tuple[Weights, History]:
    """Call `prepare` and `fit_prepared` for one member, on summaries that need no reduction."""
    prepared = prepare(estimator, seed, unit, summaries, groups, device, prior=prior)
    return fit_prepared(prepared, index, on_epoch=on_epoch)


def _arrays_under(prefix: str, weights: Weights) -> dict[str, np.ndarray]:
    return {name: values.numpy() for name, values in under_prefix(prefix, weights).items()}


class Ensemble:
    """A fitted estimator: the mixture Σ wᵢ pᵢ of its members, with wᵢ ∝ exp(−validation lossᵢ) (Zhao et al. 2022).

    Args:
        estimator: the settings with which the members were fitted.
        parameters: the number of free parameters.
        weights: what `fit_prepared` gave for each member.
        device: where the networks are evaluated.
    """

    def __init__(
        self, estimator: Estimator, parameters: int, weights: list[Weights], device: torch.device = CPU
    ) -> None:
        self.estimator, self.parameters, self.weights, self.device = estimator, parameters, weights, device
        self.scaler = Scaler(*(weights[0][name].numpy() for name in Scaler._fields))
        self.coordinates = Coordinates(**_arrays_under("coordinates", weights[0]))
        reduction = _arrays_under("reduction", weights[0])
        self.reduction = Reduction.from_arrays(reduction, self.coordinates) if reduction else None
        self.log_shares = torch.stack([-member["loss"] for member in weights]).log_softmax(0).to(device)
        self.members: Any = nn.ModuleList()
        with torch.random.fork_rng(devices=[]):
            for index, saved in enumerate(weights):
                self.members.append(estimator.member(index, parameters, self.scaler.matrix.shape[1]))
                self.members[-1].load_state_dict(under_prefix("member", saved))
        self.members.to(device).eval().requires_grad_(False)

    def given(self, summaries: np.ndarray) -> LogDensity:
        """Return the unnormalised log posteriors of B observations, from their summaries (B, k)."""
        guess, features = self.reduction(summaries) if self.reduction else (summaries[:, :0], summaries)
        x = torch.tensor(np.hstack([guess, self.scaler(features)]), dtype=torch.float32, device=self.device)

        def mixture(points: Tensor, which: Tensor) -> Tensor:
            points, observed = points.to(x), x.index_select(0, which.to(self.device))
            each = torch.stack([member.log_density(points, observed) for member in self.members])
            return each[0] if len(each) == 1 else (each + self.log_shares[:, None]).logsumexp(0)

        def log_density(unit: Tensor, which: Tensor) -> Tensor:
            if self.coordinates.are_quantiles:
                return mixture(unit, which)
            points, log_jacobian = self.coordinates.with_log_jacobian(unit)
            values = mixture(points, which)
            return values + log_jacobian.to(values) if self.estimator.learns_the_prior else values

        points_at_once = 2**12 if self.device.type == "cpu" else 2**18

        @torch.inference_mode()
        def draw(observations: np.ndarray, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
            owners, unit = np.repeat(observations, count), np.empty((len(observations) * count, self.parameters))
            drawn_by = rng.choice(len(self.members), len(owners), p=self.log_shares.double().softmax(0).cpu().numpy())
            with torch.random.fork_rng(devices=[self.device] if self.device.type == "cuda" else []):
                torch.manual_seed(int(rng.integers(2**63)))
                for index, member in enumerate(self.members):
                    own = np.flatnonzero(drawn_by == index)
                    if not len(own):
                        continue
                    for batch in np.array_split(own, -(-len(own) // points_at_once)):
                        points, log_integral = member.draw(x[torch.as_tensor(owners[batch], device=self.device)])
                        unit[batch] = points.cpu().numpy()
            draws = self.coordinates.to_unit(unit).reshape(len(observations), count, -1)
            return draws, log_integral + np.log(np.isfinite(draws[..., 0]).mean(1).clip(min=1 / count))

        direct = draw if self.estimator.draws_directly else None
        return LogDensity(log_density, len(x), self.parameters, points_at_once, direct)
