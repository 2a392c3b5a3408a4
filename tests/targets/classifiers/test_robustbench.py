"""RobustBench's checkpoints load from its cache directory into networks that compute what its own do."""

from pathlib import Path

import pytest
import torch

import bench
from bench.models.building import build_model
from bench.targets.classifiers import robustbench
from bench.targets.classifiers import robustbench_networks as networks

CPU = torch.device("cpu")


def fill_weights(network):
    """Give `network` weights that depend only on their names and shapes."""
    for name, tensor in network.state_dict().items():
        if tensor.is_floating_point():
            values = torch.sin(sum(name.encode()) + 1.7 * torch.arange(tensor.numel()).double()).view(tensor.shape)
            tensor.copy_(1 + values / 2 if tensor.ndim == 1 else 3 * values / tensor[0].numel() ** 0.5)
    return network.eval()


def build_image():
    return (torch.arange(3 * 32 * 32.0).view(1, 3, 32, 32) * 7 % 101) / 100


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda: networks.build_wide_resnet(16, 2), [14.89964051, -7.395899719]),
        (lambda: networks.build_deepmind_wide_resnet(16, 2), [10.09817789, 5.744083452]),
        (lambda: networks.build_preact_resnet(False), [1.224370252, 0.4810538137]),
        (lambda: networks.build_preact_resnet(True), [543.5185274, -628.5987616]),
        (networks.build_deepmind_preact_resnet, [1.424413536, 1.048118892]),
    ],
)
def test_network_has_the_logits_of_robustbench(build, expected):
    """`expected` is from RobustBench's classes at commit 78fcc9e, in float64."""
    logits = fill_weights(build().double())(build_image().double())
    assert logits[0, :2].tolist() == pytest.approx(expected, rel=1e-7)


@pytest.mark.parametrize(
    ("wrap", "mean"),
    [
        (lambda state: state, 0.5),
        (lambda state: {"state_dict": {f"module.{name}": value for name, value in state.items()}, "epoch": 9}, 0.5),
        (lambda state: {"last": state | {"sub_block1.layer.0.bn1.bias": torch.ones(16)}, "best": {}}, 0.5),
        (lambda state: state | {"mu": torch.full((1, 3, 1, 1), 0.25), "sigma": torch.full((1, 3, 1, 1), 0.5)}, 0.25),
    ],
)
def test_checkpoint_loads_from_the_cache_directory(wrap, mean):
    network = networks.build_wide_resnet(40, 2).eval()
    Path("models/cifar10/corruptions").mkdir(parents=True)
    torch.save(wrap(network.state_dict()), "models/cifar10/corruptions/Hendrycks2020AugMix_WRN.pt")
    name, model, _ = build_model("robustbench:Hendrycks2020AugMix_WRN", "cifar10", CPU)
    assert name == "robustbench:Hendrycks2020AugMix_WRN"
    assert torch.equal(model(build_image()), network((build_image() - mean) / 0.5))


@pytest.mark.parametrize(
    ("spec", "dataset", "cause"),
    [
        ("Wong2020Fast", "cifar10", "no file models/cifar10/Linf/Wong2020Fast.pt"),
        ("Standard:threat_model=l2,model_dir=zoo", "cifar10", "no file zoo/cifar10/L2/Standard.pt"),
        ("Wong2020Fast:threat_model=L2", "cifar10", "threat_model must be Linf, got L2"),
        ("wong2020fast", "cifar10", "Did you mean 'Wong2020Fast'"),
        ("Ding2020MMA", "cifar10", "Missing key"),
        ("Wong2020Fast", "mnist", "dataset must be cifar10"),
    ],
)
def test_unavailable_model_is_rejected_with_the_cause(spec, dataset, cause):
    Path("models/cifar10/Linf").mkdir(parents=True)
    torch.save({"fc.bias": torch.ones(10)}, "models/cifar10/Linf/Ding2020MMA.pt")
    with pytest.raises(bench.UsageError, match=cause):
        build_model(f"robustbench:{spec}", dataset, CPU)


def test_linf_is_the_default_threat_model():
    assert all(next(iter(entry)) == "Linf" for entry in robustbench.ENTRIES.values() if "Linf" in entry)
