"""`kit.read_layers`: the values, the cost and the access level."""

from dataclasses import dataclass

import pytest
import torch
from torch import nn

from bench import Attack, BenchError, UsageError, kit
from bench.core.target import Target
from bench.models.acceleration import get_search_model
from bench.models.query_counter import QueryCounter
from bench.models.randomness import average_passes


def wrap_network(access="white-box", eot=None):
    network = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(8, 3))
    network.eval().requires_grad_(False)[1].running_mean.fill_(0.3)
    images, counter = torch.rand(5, 1, 4, 4), QueryCounter(torch.device("cpu"))
    search_model = get_search_model(Target("network", "", network, images), access)
    return network, counter.wrap_model(average_passes(search_model, eot), access, eot), counter, images


@pytest.mark.parametrize("eot", [None, 3])
def test_outputs_and_gradients_are_the_unmodified_networks_and_are_counted(eot):
    network, model, counter, images = wrap_network(eot=eot)
    logits, outputs = kit.read_layers(model, images.requires_grad_(), ["1", "0"])
    assert list(outputs) == ["0", "1"]
    torch.testing.assert_close(logits, network(images))
    torch.testing.assert_close(outputs["0"], network[0](images))
    torch.testing.assert_close(outputs["1"], network[:2](images))
    actual, expected = (torch.autograd.grad(output.sum(), images) for output in (outputs["1"], network[:2](images)))
    torch.testing.assert_close(actual, expected)
    assert counter.passes.tolist() == [5 * (eot or 1)] * 2


def test_unknown_layer_lists_the_names():
    _, model, _, images = wrap_network()
    assert list(kit.read_layers(model, images)[1]) == ["0", "1", "2", "3", "4"]
    with pytest.raises(UsageError, match="unknown layer 'fc'"):
        kit.read_layers(model, images, "fc")


@pytest.mark.parametrize("access", ["scores", "decisions"])
def test_black_box_attack_cannot_read_layers(access):
    _, model, _, images = wrap_network(access)
    with pytest.raises(BenchError, match="white-box"):
        kit.read_layers(model, images)


@dataclass(frozen=True)
class EndlessFeatureGradient(Attack):
    def run(self, model, batch):
        images = batch.images.requires_grad_()
        while True:
            torch.autograd.grad(next(iter(kit.read_layers(model, images)[1].values())).sum(), images)


def test_max_passes_stops_an_attack_that_reads_only_layers(run):
    row = run(EndlessFeatureGradient(), samples=4, max_passes=6)
    assert (row.forward_passes, row.backward_passes) == (12, 12)
