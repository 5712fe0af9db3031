"""The classes that a plug-in derives from. `reion.register` then gives it a name for the config.

`Simulation`, `Statistic` and `Network` each need one method. The other classes are the bases of the built-in parts.
"""

from reion.inference.compressors.base import Compressor, Regressor, Trained
from reion.inference.compressors.custom import Network, Statistic
from reion.inference.estimators.base import Estimator, Member, Neural
from reion.inference.samplers.base import Draws, LogDensity, Sampler
from reion.simulators.base import Simulator
from reion.simulators.builder import SetBuilder
from reion.simulators.custom import Simulation

__all__ = [
    "Compressor",
    "Draws",
    "Estimator",
    "LogDensity",
    "Member",
    "Network",
    "Neural",
    "Regressor",
    "Sampler",
    "SetBuilder",
    "Simulation",
    "Simulator",
    "Statistic",
    "Trained",
]
