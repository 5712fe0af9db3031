"""Simulation-based inference of the epoch of reionization."""

import importlib
from typing import Any

# Loaded on first use, so that the command line starts at once.
_HOMES = {
    "load_config": "reion.config",
    "register": "reion.config.parts",
    "forward": "reion.api.forward",
    "Model": "reion.api.model",
    "PredictiveCheck": "reion.api.predictive",
    "Posteriors": "reion.model.posteriors",
    "Summary": "reion.model.posteriors",
    "infer": "reion.pipeline.infer",
    "plan": "reion.pipeline.plan",
    "submit": "reion.pipeline.submit",
    "status": "reion.pipeline.status",
    "doctor": "reion.pipeline.doctor",
    **dict.fromkeys(
        ["run", "simulate", "train", "fit", "calibrate", "rounds", "report", "figures"], "reion.pipeline.stages"
    ),
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version(__name__)
    if name == "plugins":
        return importlib.import_module("reion.plugins")
    if name not in _HOMES:
        raise AttributeError(f"module 'reion' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "plugins"]
