"""Reads a target's intermediate layers through the wrappers that count its passes."""

from collections.abc import Sequence
from contextlib import ExitStack
from contextvars import ContextVar
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from bench.kit.batching import Model
from bench.utils.errors import BenchError, build_unknown_name_error


class _Request(NamedTuple):
    names: Sequence[str] | None
    passes: list[dict[str, Tensor]]


_request: ContextVar[_Request | None] = ContextVar("layer_request", default=None)


def read_layers(
    model: Model, images: Tensor, names: str | Sequence[str] | None = None
) -> tuple[Tensor, dict[str, Tensor]]:
    """Run one forward pass, and return the logits and the outputs of the target's layers.

    A gradient through any of them counts as one backward pass. Under `--eot` each is the mean over the passes.

    Args:
        model: The model that `Attack.run` or `Attack.fit` received.
        images: The inputs, which are not split into chunks.
        names: Names from the target's `named_modules`. None selects each layer that has no sublayers.

    Returns:
        The logits, and each layer's output by name, in order of execution. A layer that runs twice gives its last.

    Raises:
        UsageError: If the target has no layer of a name.
        BenchError: If the attack is not white-box, or if a named layer does not return a tensor.
    """
    request = _Request([names] if isinstance(names, str) else names, [])
    token = _request.set(request)
    try:
        logits = model(images)
    finally:
        _request.reset(token)
    if not request.passes:
        raise BenchError("read_layers needs the model that the harness passes to an attack with access = 'white-box'")
    zero = logits[:, :0].sum()  # Connects each output to the logits, where backward passes are counted.
    return logits, {
        name: torch.stack([outputs[name] for outputs in request.passes]).float().mean(0) + zero
        for name in request.passes[0]
    }


def expose_layers(search_model: Model, network: nn.Module) -> Model:
    """Return a function that calls `search_model`, or within `read_layers` the unmodified `network`.

    The search model has other layers than the network, because its batch normalization is folded.
    """

    def call_model(images: Tensor) -> Tensor:
        request = _request.get()
        if request is None:
            return search_model(images)
        outputs: dict[str, Tensor] = {}
        with ExitStack() as stack:
            for name, layer in _select_layers(network, request.names).items():
                stack.enter_context(layer.register_forward_hook(partial(_store_output, outputs, name)))
            logits: Tensor = network(images.clone())
        for name in request.names or ():
            if name not in outputs:
                raise BenchError(f"the layer {name!r} did not return a tensor in the target's forward pass")
        request.passes.append(outputs)
        return logits

    return call_model


def _store_output(outputs: dict[str, Tensor], name: str, layer: nn.Module, inputs: object, output: object) -> None:
    if isinstance(output, Tensor):
        outputs.pop(name, None)
        outputs[name] = output.clone()  # The next layer may work in place.


def _select_layers(network: nn.Module, names: Sequence[str] | None) -> dict[str, nn.Module]:
    layers = {name: layer for name, layer in network.named_modules() if name}
    if any(isinstance(layer, torch.jit.ScriptModule) for layer in layers.values()):
        raise BenchError("the layers of a TorchScript target cannot be read; pass the target as Python source")
    if names is None:
        return {name: layer for name, layer in layers.items() if next(layer.children(), None) is None}
    for name in names:
        if name not in layers:
            raise build_unknown_name_error("layer", name, layers)
    return {name: layers[name] for name in names}
