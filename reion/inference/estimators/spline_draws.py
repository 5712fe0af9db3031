"""Drawing from zuko's autoregressive spline flows, with one spline for each parameter and layer.

zuko inverts a layer of d parameters in d passes, and builds all d splines in each. Only one is new in a pass, so
this gives the same draws for a fraction of the work.
"""

from typing import Any

import torch
from torch import Tensor
from zuko.flows import MaskedAutoregressiveTransform
from zuko.utils import unpack


def draw_from_spline_flow(flow: Any, context: Tensor) -> Tensor:
    """Draw one point (M, d) from a `zuko.flows.Flow` for each row of `context` (M, k)."""
    points = flow.base(context).expand(context.shape[:1]).rsample()
    for layer in reversed(flow.transform.transforms):
        points = _invert(layer, points, context)
    return points


def _invert(layer: Any, outputs: Tensor, context: Tensor) -> Tensor:
    """Find the inputs (M, d) that a layer takes to these outputs, each from those before it in the layer's order."""
    if not isinstance(layer, MaskedAutoregressiveTransform):  # as with one parameter
        return layer(context).inv(outputs)
    parameters, (*hidden_layers, last) = outputs.shape[1], layer.hyper
    weights, biases = (each.unflatten(0, (parameters, -1)) for each in (last.mask * last.weight, last.bias))
    known = torch.cat([torch.zeros_like(outputs), context], 1)
    for parameter in layer.order.argsort().tolist():
        hidden = known
        for hidden_layer in hidden_layers:
            hidden = hidden_layer(hidden)
        knots = torch.nn.functional.linear(hidden, weights[parameter], biases[parameter])
        known[:, parameter] = layer.univariate(*unpack(knots, layer.shapes)).inv(outputs[:, parameter])
    return known[:, :parameters]
