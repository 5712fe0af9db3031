"""What the report shows of lightcones alone: the parameters' effects, and what the compressor looks at."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from reion.inference.prior import Prior
from reion.reporting.text import CaptionedFigures
from reion.simulators.builder import SetBuilder
from reion.simulators.lightcone.compressors.layers import FoldedConv3d
from reion.simulators.lightcone.figures import kernels_and_responses, saliency_maps

KERNELS = 4
MAX_MAPS = 4
STEPS = np.arange(-2, 3) / 6  # of the narrowest range; the paper's 0.233


def parameter_strips(builder: SetBuilder) -> CaptionedFigures:
    """Figure 6 of Zhao et al. (2022): one realisation, with each parameter stepped through the prior's centre."""
    prior, figures = builder.prior, []
    in_equal_steps = prior.is_uniform and all(name.startswith("log10_") for name in prior.names)
    steps = np.diag(prior.width.min() / prior.width if in_equal_steps else np.ones(len(prior)))
    theta = prior.from_unit(np.concatenate([0.5 + STEPS[:, None] * step for step in steps]))
    made: list[Any] = list(builder.simulate("strips", np.zeros(len(theta), int), theta))
    for series in np.split(np.arange(len(theta)), len(prior)):
        simulations = {name: np.stack([made[index][name] for index in series]) for name in made[0]}
        figures.append(builder.settings.picture(simulations | {"theta": theta[series]}, builder.axes, prior))
    caption = "One realisation, with each parameter in turn stepped through the prior's centre."
    return CaptionedFigures("strips", caption, figures)


def what_the_network_sees(network: nn.Module, observed: Tensor, prior: Prior) -> list[CaptionedFigures]:
    """Figures 7 and 8 of that paper, for the one of some lightcones (B, n, n, slices) that has the most structure."""
    x = observed[int(observed.flatten(1).std(1).argmax())][None].clone().requires_grad_()
    seen, figures = x.detach()[0].cpu().numpy(), []
    layers: Any = getattr(network, "convolutions", None)
    if layers is not None and isinstance(layers[0], FoldedConv3d):
        with torch.no_grad():
            responses = layers[1](layers[0](x)).relu()[0]
            liveliest = responses.flatten(1).std(1).argsort(descending=True)[:KERNELS]
            arrays = [values[liveliest].cpu().numpy() for values in (layers[0].weight[:, 0], responses)]
        caption = "Four kernels of the first layer, plane by plane, and their responses."
        figures.append(CaptionedFigures("kernels", caption, [kernels_and_responses(seen, *arrays)]))
    gradients = [torch.autograd.grad(summary, x, retain_graph=True)[0][0] for summary in network(x)[0, :MAX_MAPS]]
    caption = "Saliency: the logarithm of each summary's gradient with respect to the lightcone."
    maps = saliency_maps(seen, torch.stack(gradients).cpu().numpy(), prior)
    return [*figures, CaptionedFigures("saliency", caption, [maps])]
