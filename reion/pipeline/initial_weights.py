"""`compressor.initial_weights`: the network of another run or model, from which training starts."""

import hashlib
from pathlib import Path

from torch import Tensor, nn

from hpc.errors import BadInput
from hpc.files import read_json
from hpc.settings import fingerprint
from hpc.weights import load_weights, save_weights, under_prefix
from reion.io.layout import CONFIG, MODEL, STAGES
from reion.presets import shipped_models


class InitialWeights:
    """The tensors of a trained compressor, read from `source`: a run directory, a model file or a shipped model.

    Training keeps a copy in `run_directory`, which is read if the source has since been moved or deleted.
    """

    def __init__(self, source: str, run_directory: Path) -> None:
        self.label = f'compressor.initial_weights = "{source}"'
        self.copy_path = run_directory / STAGES / f"compressor-{fingerprint(source)}.initial"
        path = self._find_file(shipped_models().get(source, Path(source)), run_directory)
        self.tensors, header = load_weights(path)
        if "config" in header:
            self.kind: str = header["config"]["compressor"]["kind"]
            self.tensors = under_prefix("compressor", self.tensors)
        else:
            self.kind = header.get("settings", {}).get("kind", "")
        self.content_hash = _compute_content_hash(self.tensors)

    def _find_file(self, source: Path, run_directory: Path) -> Path:
        if source.resolve() in (run_directory.resolve(), (run_directory / MODEL).resolve()):
            raise BadInput(
                f"{self.label} is this run's own model, which training would replace. "
                f"Name a copy of its {MODEL}, or pass a different --out"
            )
        path = _find_trained_network(source) if source.is_dir() else source
        if path is not None and path.is_file():
            return path
        if self.copy_path.exists():
            return self.copy_path
        raise BadInput(
            f"{self.label} is not a run with a trained compressor, a model file or a shipped model "
            f"({', '.join(shipped_models())})"
        )

    def load_into(self, network: nn.Module, kind: str) -> None:
        """Set the weights of `network`, a compressor of this `kind`. Raise BadInput if the architectures differ."""
        if kind != self.kind:
            raise BadInput(f'{self.label} holds a network of kind "{self.kind}", but compressor.kind = "{kind}"')
        expected = {name: tuple(tensor.shape) for name, tensor in network.state_dict().items()}
        found = {name: tuple(tensor.shape) for name, tensor in self.tensors.items()}
        for name in expected | found:
            if expected.get(name) != found.get(name):
                raise BadInput(
                    f"{self.label} has another architecture: the shape of tensor {name} is {found.get(name)} there and "
                    f"{expected.get(name)} here. The layer settings, the shape of x and the parameter count must match"
                )
        network.load_state_dict(self.tensors)

    def save_copy(self) -> None:
        save_weights(self.copy_path, self.tensors, {"settings": {"kind": self.kind}})


def _find_trained_network(run_directory: Path) -> Path | None:
    """Return a run's model or, if it stopped after `train`, the newest network trained with its current settings."""
    if (run_directory / MODEL).exists():
        return run_directory / MODEL
    if not (run_directory / CONFIG).exists():
        return None
    settings = read_json(run_directory / CONFIG)["compressor"]
    paths = (run_directory / STAGES).glob("compressor-*.safetensors")
    matching = [path for path in paths if load_weights(path)[1]["settings"] == settings]
    return max(matching, key=lambda path: path.stat().st_mtime, default=None)


def _compute_content_hash(tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(tensors[name].numpy().tobytes())
    return digest.hexdigest()
