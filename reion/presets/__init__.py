"""Ready configs. Each file's first line says what it is for."""

from pathlib import Path

from hpc.errors import BadInput


def presets() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(__file__).parent.glob("*.toml"))}


def shipped_models() -> dict[str, Path]:
    """Trained models, each beside the preset that made it."""
    return {path.stem: path for path in sorted(Path(__file__).parent.glob("*.safetensors"))}


def preset_path(name: str) -> Path:
    if name not in presets():
        raise BadInput(f"{name} is neither a file nor a preset; presets: {', '.join(presets())}")
    return presets()[name]
