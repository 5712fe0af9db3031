"""The train stage: the compressor's network, on all ranks."""

import importlib.util
import math
import shutil
from collections.abc import Callable
from dataclasses import asdict

import numpy as np
import torch
from torch import Tensor, nn

from hpc.devices import CPU, cores_of_rank, free_memory, reusing_memory, threads
from hpc.errors import Stopped
from hpc.progress import progress, say
from hpc.ranks import world
from hpc.settings import Settings
from hpc.signals import stop_if_requested
from hpc.store import Store
from hpc.team import Team, training_team
from hpc.training import Data, History, Trainer, discard_checkpoints, split_by_group
from hpc.weights import flush_tiny_values, is_whole, save_weights
from reion.inference.compressors.base import Regressor, Trained
from reion.model.compression import Compression
from reion.pipeline.compress import caches_inputs, compressed_set, new_compression, noise_keys
from reion.pipeline.folder import Run
from reion.pipeline.repair import retire_summaries

MEMORY_FOR_SIMULATIONS = 0.4  # of what is free; the network needs the rest
MAX_GPU_BYTES_FOR_NETWORK = 20e9  # twice the activations of the paper's network, for a batch of 32
VALUES_WORTH_COMPILING = 2e11  # about 2,000 steps at the paper's size
SIMULATIONS_TO_ADAPT = 1024


class CompressorLoss(nn.Module):
    """The network's loss on stored simulations, which get new noise and errors at every training step."""

    def __init__(self, run: Run, compression: Compression) -> None:
        super().__init__()
        self.run, self.compression = run, compression
        self.network: Regressor = compression.network

    def inputs(self, x: Tensor, rows: Tensor) -> Tensor:
        if caches_inputs(self.run):
            return self._one_draw(x.to(self.compression.device))
        keys = noise_keys(self.run, "compressor", rows.numpy())
        return self.network.network_inputs(self.compression.observed(x, keys, fresh_noise=self.training))

    def _one_draw(self, cached: Tensor) -> Tensor:
        """With noise or errors, the cached inputs are (B, draws, ...). Validation always takes the first draw."""
        draws, count, device = self.compression.observing.draws, len(cached), cached.device
        if not draws:
            return cached
        if not self.training:
            return cached[:, 0]
        return cached[torch.arange(count, device=device), torch.randint(draws, (count,), device=device)]

    def loss(self, x: Tensor, theta: Tensor, rows: Tensor) -> Tensor:
        return self.network.loss(self.inputs(x, rows), theta)


def is_trained(run: Run) -> bool:
    return not run.config.compressor.trains or is_whole(run.compressor_path)


def train_compressor(run: Run) -> None:
    """Train the compressor's network unless it has been trained. Collective."""
    compressor = run.config.compressor
    if not isinstance(compressor, Trained) or world().on_root(lambda: is_trained(run)):
        return
    store, rows = run.finished_set("compressor")
    world().on_root(lambda: retire_summaries(run))
    if run.initial_weights:
        world().on_root(run.initial_weights.save_copy)
    recipe, compression, cached = compressor.training, new_compression(run), None
    if caches_inputs(run):
        path, batch = run.inputs_path("compressor"), compression.rows_at_once
        cached = compressed_set(run, "compressor", path, compression.training_inputs, batch)["front"]
    split = split_by_group(store.given["group"][rows], recipe.validation_fraction, (run.config.seed, "compressor"))
    max_ranks = max(1, min(recipe.rows_per_batch(len(split[0])), len(split[0])) // 2)
    with training_team(max_ranks, run.device, compressor.backend) as team, threads(cores_of_rank()):
        if team is not None:
            theta = run.prior.to_flattened(run.inferred(store.given["theta"][rows]))
            load, streamed = _loader(store, rows, theta, cached, run.device)
            with reusing_memory():
                _train(run, compressor, CompressorLoss(run, compression), Data(load, *split, streamed), team)
    stop_if_requested()


def _train(run: Run, compressor: Trained, objective: CompressorLoss, data: Data, team: Team) -> None:
    checkpoint, network = run.compressor_path.with_suffix(".checkpoint"), objective.network
    where = "streamed from disk" if data.streamed else "in memory"
    say(f"train: {team.size} rank(s) on {run.device.type} ({team.backend}), simulations {where}")
    torch.backends.cudnn.benchmark = True
    if compressor.statistics_settings and not run.initial_weights:  # those were trained on their own scaling
        examples = data.batches(list(data.training_rows[:SIMULATIONS_TO_ADAPT, None]))
        with threads(1):  # every rank has to arrive at the same scaling
            network.adapt(torch.cat([objective.eval().inputs(x, rows) for x, _, rows in examples]))
    value_count = compressor.training.epochs * len(data.training_rows) * math.prod(run.shape)
    if not compressor.statistics_settings and _worth_compiling(run.device, value_count, team):
        network.features = torch.compile(network.features, dynamic=False)  # type: ignore[method-assign]
    trainer = Trainer(objective, data, compressor.training, (run.config.seed, "compressor"), team, checkpoint)
    try:
        with progress("train epochs", compressor.training.epochs, len(trainer.history.training)) as advance:
            history = trainer.run(lambda history: advance(1, f"(validation loss {history.validation[-1]:.4f})"))
    except Stopped:
        return  # the ranks outside the team have to hear of it too
    if team.rank == 0:
        # Buffers are left alone, because a scaling of the inputs may be tiny by its units.
        weights = network.state_dict() | flush_tiny_values(dict(network.named_parameters()))
        save_weights(run.compressor_path, weights, describe(compressor, history))
        discard_checkpoints(checkpoint)


def _worth_compiling(device: torch.device, values: int, team: Team) -> bool:
    """Compiling pays only for a long training on one GPU; a team's collectives would cut the graph at every layer."""
    has_tools = importlib.util.find_spec("triton") is not None and any(map(shutil.which, ("gcc", "clang")))
    return device.type == "cuda" and team.size == 1 and values > VALUES_WORTH_COMPILING and has_tools


def describe(settings: Settings, history: History) -> dict:
    """Return the header of a trained network's file."""
    return {"settings": settings.model_dump(mode="json"), "history": asdict(history)}


def home_for(size: int, device: torch.device) -> torch.device | None:
    """Choose where a set of so many bytes is kept for training: on the device, on the host, or (None) on disk."""
    if device.type == "cuda" and size < free_memory(device) - MAX_GPU_BYTES_FOR_NETWORK:
        return device
    return next((home for home in (device, CPU) if size < MEMORY_FOR_SIMULATIONS * free_memory(home)), None)


def _loader(
    store: Store, rows: np.ndarray, parameters: np.ndarray, cached: np.ndarray | None, device: torch.device
) -> tuple[Callable[[np.ndarray], tuple[Tensor, ...]], bool]:
    """Return a function that loads a batch of places in `rows`, and whether it is slow enough to be run ahead."""
    theta = torch.tensor(parameters, dtype=torch.float64, device=device)
    held = None if cached is None else torch.from_numpy(cached).to(device)
    if held is None and (home := home_for(len(rows) * store.columns["x"].nbytes, device)):
        shape, dtype = store.columns["x"]
        held = torch.empty(len(rows), *shape, dtype=getattr(torch, dtype), device=home)
        for block in store.blocks(rows):
            held[np.searchsorted(rows, block)] = torch.from_numpy(store.read(block)["x"]).to(home)

    def load(places: np.ndarray) -> tuple[Tensor, ...]:
        x = torch.from_numpy(store.read(rows[places])["x"]) if held is None else held[places]
        return x.to(device), theta[places], torch.from_numpy(rows[places])

    return load, held is None or held.device != device
