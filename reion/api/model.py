"""`reion.Model`: fitting a model to arrays, and asking it for posteriors."""

import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np

from hpc.errors import BadInput, JobError
from hpc.ranks import world
from hpc.streams import stream
from reion.api.arguments import (
    convert_groups,
    convert_integer,
    convert_mapping,
    convert_names,
    convert_prior,
    convert_real_array,
    convert_theta,
    create_type_error,
)
from reion.api.forward import forward
from reion.api.predictive import PredictiveCheck
from reion.config import ConfigSource, load_config
from reion.inference.calibration.correction import Correction
from reion.inference.prior import Prior
from reion.io.formats.objects import read_object
from reion.io.observations import ReadOptions
from reion.model.likelihood import Likelihood, find_likelihood
from reion.model.posteriors import Posteriors
from reion.model.sampling import Request, draw_posteriors, log_posterior
from reion.model.trained import TrainedModel
from reion.simulators.extras import split_extras

MIN_REPLICATIONS, MAX_REPLICATIONS = 20, 10**5


class Model(TrainedModel):
    """A trained model. `Model.load` reads one that a run has made, and `Model.fit` makes one from arrays."""

    @classmethod
    def fit(
        cls,
        theta: Any,
        x: Any,
        prior: Mapping[str, Any],
        *,
        derived: Mapping[str, Any] | None = None,
        groups: Any = None,
        **sections: Any,
    ) -> Self:
        """Fit a model to simulations in memory, and check it on some that are held out.

        A tenth of them, up to 1,000, calibrates the error bars, and as many test them. Look at the model's `verdict`.
        With fewer than 2,000 simulations, the error bars are also cross-validated on the training simulations.

        Args:
            theta: (N, d) values of the free parameters, drawn from the prior; or a dict or a table of them by name.
            x: (N, ...) the simulated data; or a dict or a table of named columns.
            prior: the entries of a config's [prior] table.
            derived: an array (N, ...) for each derived quantity whose posterior is wanted.
            groups: (N,) labels of the simulations that share a realisation, and so have to stay in one set.
            sections: any other entries of a config, such as `estimator={"kind": "delfi"}`, `targets` or `seed`.

        Example::

            model = reion.Model.fit(theta, x, prior={"slope": [-1, 1], "offset": {"normal": [1, 0.3]}})
        """
        from reion.pipeline.stages import run_stages

        if "simulator" in sections:
            raise BadInput("Model.fit takes its simulations from theta and x, so it has no `simulator`")
        for name, value in sections.items():
            if callable(value):
                raise create_type_error(name, value, 'an entry of a config, such as estimator={"kind": "npe"}')
        prior = convert_prior(prior)
        derived = convert_mapping("derived", derived, "a dict with an array (N, ...) for each derived quantity")
        if taken := derived.keys() & {"theta", "x", "group", "file", "allow_pickle", *prior}:
            raise BadInput(f"a derived quantity cannot be named {min(taken)}")
        arrays = {"theta": convert_theta(theta, Prior(prior)), "x": _as_array(x)}
        arrays |= {name: convert_real_array(f"derived[{name!r}]", values) for name, values in derived.items()}
        if groups is not None:
            arrays["group"] = convert_groups(groups)
        for name, values in arrays.items():
            if values.shape[:1] != arrays["theta"].shape[:1]:
                raise BadInput(f"{name} has shape {values.shape}, but theta has {len(arrays['theta'])} simulations")
        sections.setdefault("targets", list(derived))
        with tempfile.TemporaryDirectory() as own_folder:
            path = Path(world().on_root(lambda: own_folder)).resolve() / "arrays.npz"
            world().on_root(lambda: np.savez(path, allow_pickle=False, **arrays))
            simulator = {"kind": "table", "path": path, "derived": list(derived)}
            try:
                run_stages({"simulator": simulator, "prior": prior, **sections}, path.parent / "run", skip=["report"])
            except JobError as error:  # its message would name files that are about to go
                lines = str(error).replace(str(path), "the arrays").splitlines()
                raise type(error)("\n".join(line for line in lines if ".failures.log" not in line)) from None
            model = cls.load(path.parent / "run")
            world().barrier()
        return model

    def infer(
        self,
        x: Any,
        draws: int | None = None,
        raw: bool = False,
        first: int = 0,
        add_noise: bool = False,
        map: Mapping[str, str] | None = None,
        drop: Iterable[str] = (),
        likelihood: Likelihood | str | None = None,
        joint: bool = False,
    ) -> Posteriors:
        """Draw from the posteriors of one observation or a stack of them, in this process.

        Args:
            x: an array, a table or a dict, with or without a first axis of observations.
            draws: for each posterior; by default, the config's `posterior.draws`.
            raw: leave out the correction that was fitted on the calibration set.
            first: the number of the first observation, which keys the random draws.
            add_noise: x is a clean simulation, to be observed with the model's telescope.
            map: what names or units of x stand for.
            drop: names or units of x that are to be left out.
            likelihood: a function that multiplies each posterior. It takes a dict with an array (M, ...) for each
                parameter and derived quantity, and returns ln L (M,), without the prior.
            joint: the observations are independent ones of the same universe, and give one posterior together.

        Example::

            model.infer(x, likelihood=lambda values: -0.5 * ((values["tau"] - 0.054) / 0.007) ** 2)
        """
        if not (likelihood is None or isinstance(likelihood, str) or callable(likelihood)):
            raise create_type_error("likelihood", likelihood, 'a function that returns ln L, or "file.py:name"')
        draws = None if draws is None else convert_integer("draws", draws)
        mapped = convert_mapping("map", map, "a dict from each name or unit of x to its meaning")
        options = ReadOptions(mapped=mapped, dropped=convert_names("drop", drop), noise_free=add_noise)
        request = Request(draws, raw, add_noise, find_likelihood(likelihood) if likelihood else None, joint)
        request.check(self)
        return draw_posteriors(self, self.as_stack(x, options), request, convert_integer("first", first))

    def log_prob(self, theta: Any, x: Any, raw: bool = False) -> np.ndarray:
        """The normalised log posterior of one observation, which is the density of the draws that `infer` gives.

        Args:
            theta: (N, d) values of the inferred parameters; or a dict or a table of them by name.
            x: one observation. Unlike `infer`, this does not say whether it looks like the simulations.
            raw: leave out the correction that was fitted on the calibration set.

        Returns:
            (N,) ln p(θ | x), in the prior's units; −∞ outside the prior.

        Example::

            best = points[model.log_prob(points, x).argmax()]
        """
        checked = self.check(self._one_observation(x))
        return log_posterior(self, convert_theta(theta, self.prior), checked, Correction() if raw else self.correction)

    def predictive_check(
        self,
        x: Any,
        simulator: ConfigSource | Callable[[np.ndarray, np.random.Generator], Any] | None = None,
        draws: int = 200,
        seed: int = 0,
    ) -> PredictiveCheck:
        """Simulate at draws from an observation's posterior, and see whether the observation is like the results.

        Args:
            x: one observation.
            simulator: the run's config, or a function `f(theta, rng)` as the simulator kind `python` takes. It may be
                left out for a built-in simulator that reads no files.
            draws: the number of simulations.
            seed: keys their random numbers.

        Example::

            check = model.predictive_check(x, "line.toml")
            print(check)
            check.plot().savefig("check.pdf")
        """
        prior = self.config.parameters
        draws, seed = convert_integer("draws", draws), convert_integer("seed", seed)
        if not MIN_REPLICATIONS <= draws <= MAX_REPLICATIONS:
            raise BadInput(f"draws = {draws} must be between {MIN_REPLICATIONS} and {MAX_REPLICATIONS:,}")
        if len(prior) > len(self.prior):
            raise BadInput("a predictive check needs the posterior of every parameter, but this model has `targets`")
        stack = self._one_observation(x)
        theta = draw_posteriors(self, stack, Request(max(draws, self.config.posterior.draws))).samples[0]
        theta = stream(seed, "predictive").permutation(theta)[:draws]
        if callable(simulator):
            points = enumerate(prior.with_fixed(theta))
            results = (split_extras(simulator(point, stream(seed, "forward", row)))[0] for row, point in points)
            simulated = np.concatenate([self._one_observation(result) for result in results])
        else:
            simulated = forward(self._config_to_simulate(simulator), theta, seed)["x"]
        keys: Any = [(seed, "predictive", "noise", row) for row in range(draws)]
        return PredictiveCheck(
            theta=theta,
            names=self.data_check.names(),
            observed=self.compression(stack)["statistics"][0],
            replicated=self.compression.of_simulations(simulated, keys)["statistics"],
        )

    def _config_to_simulate(self, source: ConfigSource | None) -> ConfigSource:
        own = self.config.simulator
        if source is None:
            # A model file has only the bare names of its simulator's files, and is not trusted to name code.
            if any(getattr(own, key) for key in own.path_settings):
                raise BadInput("this model's simulator is not in its file; pass the run's config, or the function")
            return self.config
        config = load_config(source)
        if config.parameters.names != self.prior.names:
            raise BadInput(f"the config has the parameters {config.parameters.names}, and the model {self.prior.names}")
        return config

    def _one_observation(self, x: Any) -> np.ndarray:
        stack = self.as_stack(x, ReadOptions())
        if len(stack) != 1:
            raise BadInput(f"x holds {len(stack)} observations, but this call takes one")
        return stack


def _as_array(x: Any) -> np.ndarray:
    """Simulated data as one array. Named columns become the fields of a structured array, and so keep their names."""
    data = read_object(x, "x")
    if not data.is_table:
        return np.asarray(data.get_real_values(next(iter(data.variables))))
    columns = {name: np.asarray(data.get_real_values(name)) for name in data.variables}
    if not data.is_named:
        return np.stack(list(columns.values()), -1)
    fields = [(name, values.dtype, values.shape[1:]) for name, values in columns.items()]
    return np.rec.fromarrays(list(columns.values()), dtype=fields).view(np.ndarray)
