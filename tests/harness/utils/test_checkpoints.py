"""`bench.load_into` reads both formats of `torch.save` in every common layout, and runs no pickled code."""

import argparse
import collections
import datetime
import io
import os
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import bench
from bench.utils import checkpoints
from bench.utils.checkpoints import read_checkpoint


def build_network():
    return nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2))


def add_prefix(prefix, state_dict):
    return {prefix + name: tensor for name, tensor in state_dict.items()}


def assert_loads(path, expected, **options):
    actual = bench.load_into(build_network(), path, **options).state_dict()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.fixture(params=["zip", "legacy"])
def save_checkpoint(request):
    def save_checkpoint(checkpoint, **options):
        torch.save(checkpoint, "checkpoint.pt", _use_new_zipfile_serialization=request.param == "zip", **options)
        return Path("checkpoint.pt")

    return save_checkpoint


@pytest.fixture
def state():
    return build_network().state_dict()


@pytest.fixture
def other_state():
    return build_network().state_dict()


LAYOUTS = {
    "plain": lambda state: state,
    "lightning": lambda state: {"epoch": 3, "state_dict": add_prefix("model.", state)},
    "compile_of_ddp": lambda state: add_prefix("_orig_mod.module.", state),
    "ddp_of_compile": lambda state: add_prefix("module._orig_mod.", state),
    "wrapped_submodule": lambda state: {name.replace("0.", "0.module."): value for name, value in state.items()},
    "nested": lambda state: {"run": {"weights": add_prefix("module.net.", state)}, "loss": torch.ones(1)},
    "list": lambda state: {"state_dict": [state]},
    "identical_copies": lambda state: {"last": state, "best": {name: value.clone() for name, value in state.items()}},
    "no_batch_count": lambda state: {name: value for name, value in state.items() if "num_batches" not in name},
    "other_network": lambda state: {"model": state, "discriminator": nn.Linear(2, 1).state_dict()},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_loads(save_checkpoint, state, layout):
    assert_loads(save_checkpoint(LAYOUTS[layout](state)), state)


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_metadata_is_ignored(save_checkpoint, state, protocol):
    metadata = [
        *(np.float64(0.99), np.arange(3), np.array([{}], object), argparse.Namespace(lr=0.1, output=Path("runs"))),
        *(datetime.datetime(2020, 1, 1), collections.defaultdict(list, a=[1]), collections.deque([1, 2])),
        *(collections.Counter([1]), {1}, b"\xff", range(3), torch.device("cpu"), torch.Size([1]), torch.float16),
        torch.optim.Adam(build_network().parameters()).state_dict(),
    ]
    assert_loads(save_checkpoint({"state_dict": state, "metadata": metadata}, pickle_protocol=protocol), state)


def test_tensors_keep_dtype_strides_and_values(save_checkpoint):
    base = torch.arange(24.0).view(4, 6)
    expected = [base, base.t(), base[1:, ::2], base[2, 3], torch.empty(0, 2), nn.Parameter(base + 1)]
    expected += [base.to(dtype) for dtype in checkpoints._STORAGE_DTYPES.values()]
    actual, _ = read_checkpoint(save_checkpoint([expected, argparse.Namespace()]).read_bytes())
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_stride=True)


def test_wrapped_network_loads_unwrapped_weights(save_checkpoint, state):
    network = bench.load_into(nn.DataParallel(build_network()), save_checkpoint(state))
    torch.testing.assert_close(network.module.cpu().state_dict(), state)


def test_load_hook_converts_outdated_names(save_checkpoint):
    direction, magnitude = torch.eye(2), torch.full((2, 1), 3.0)
    path = save_checkpoint({"net": add_prefix("module.", {"weight_g": magnitude, "weight_v": direction})})
    network = bench.load_into(nn.utils.parametrizations.weight_norm(nn.Linear(2, 2, bias=False)), path)
    assert network.weight.tolist() == [[3, 0], [0, 3]]


@pytest.mark.parametrize("keys", [("last", "best"), ("state_dict", "state_dict_ema"), ("model", "ema")])
@pytest.mark.parametrize("is_flat", [False, True])
def test_two_sets_of_weights_need_a_key(save_checkpoint, state, other_state, keys, is_flat):
    first, second = keys
    flat_checkpoint = add_prefix(f"{first}.", state) | add_prefix(f"{second}.", other_state)
    path = save_checkpoint(flat_checkpoint if is_flat else {first: state, second: other_state})
    for key in (None, "unknown"):
        with pytest.raises(bench.UsageError, match=f"pass key='{first}' or key='{second}' to bench.load_into"):
            bench.load_into(build_network(), path, key=key)
    assert_loads(path, state, key=first)
    assert_loads(path, other_state, key=second)


def test_shared_and_cyclic_references_load(save_checkpoint, state):
    checkpoint = {"last": state, "best": state}
    checkpoint["cycle"] = checkpoint
    assert_loads(save_checkpoint(checkpoint), state, key="best")


def test_extra_entries_are_ignored_only_with_a_key(save_checkpoint, state):
    path = save_checkpoint({"state_dict": add_prefix("model.", state) | {"normalize.mean": torch.ones(3)}})
    with pytest.raises(bench.UsageError, match=r"'normalize\.mean'.*key='state_dict\.model'"):
        bench.load_into(build_network(), path)
    assert_loads(path, state, key="state_dict.model")


def test_unnamed_averaged_weights_are_reported(save_checkpoint, state, other_state, caplog):
    assert_loads(save_checkpoint({"model": state, "ema": {"shadow_params": list(other_state.values())}}), state)
    assert "at key='model', not those at 'ema'" in caplog.text


def test_missing_weight_is_named(save_checkpoint, state):
    del state["0.bias"]
    with pytest.raises(bench.UsageError, match=r'Missing key.*: "0\.bias"\.$'):
        bench.load_into(build_network(), save_checkpoint({"state_dict": add_prefix("module.", state)}))


def test_numpy_weight_is_rejected(save_checkpoint, state):
    with pytest.raises(bench.UsageError, match=r"'0\.bias' holds a NumPy"):
        bench.load_into(build_network(), save_checkpoint(state | {"0.bias": np.zeros(2)}))


class Call:
    """Pickles as a call of `function`."""

    def __init__(self, function, *arguments):
        self.function, self.arguments = function, arguments

    def __reduce__(self):
        return self.function, self.arguments


CREATE_MARKER = Call(os.mkdir, "marker")
UNSAFE_CALLS = {
    "mkdir": CREATE_MARKER,
    "eval": Call(eval, "open('marker', 'w').close()"),
    "getattr": Call(getattr, "text", "upper"),
    "loads": Call(pickle.loads, pickle.dumps(CREATE_MARKER)),
    "_load_from_bytes": Call(torch.storage._load_from_bytes, pickle.dumps(CREATE_MARKER)),
    "Linear": nn.Linear(1, 1),
}


@pytest.mark.parametrize("name", UNSAFE_CALLS)
def test_unlisted_global_is_rejected_and_not_called(save_checkpoint, state, name):
    path = save_checkpoint({"state_dict": state, "args": argparse.Namespace(value=UNSAFE_CALLS[name])})
    with pytest.raises(bench.UsageError, match=rf"not on the allow-list \('[\w.]+\.{name}'\)"):
        bench.load_into(build_network(), path)
    assert not Path("marker").exists()


@pytest.mark.parametrize("index", range(5))
def test_every_pickle_of_a_legacy_file_is_restricted(index):
    values = [checkpoints.LEGACY_MAGIC_NUMBER, 1001, {}, {}, []]
    values[index] = CREATE_MARKER
    with pytest.raises(bench.UsageError, match="not on the allow-list"):
        read_checkpoint(b"".join(pickle.dumps(value, 2) for value in values))
    assert not Path("marker").exists()


@pytest.mark.parametrize("global_name", [b"torch._utils\n_rebuild_tensor", b"argparse\nNamespace"])
def test_pickle_cannot_modify_a_resolved_global(global_name):
    set_attribute = b"c" + global_name + b"\n(N(Vmodified\nI1\ndtb."
    with pytest.raises(bench.UsageError, match="not a checkpoint"):
        read_checkpoint(set_attribute)
    assert not hasattr(checkpoints._rebuild_tensor, "modified")
    assert not hasattr(checkpoints.Placeholder, "modified")


def test_torchscript_archive_is_rejected():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("model/constants.pkl", pickle.dumps(()))
    with pytest.raises(bench.UsageError, match="TorchScript"):
        read_checkpoint(file.getvalue())


def test_truncated_file_is_rejected(save_checkpoint, state):
    content = save_checkpoint(state).read_bytes()
    for length in [*range(0, len(content), 37), len(content) - 1]:
        with pytest.raises(bench.UsageError):
            read_checkpoint(content[:length])


def test_tensor_outside_its_storage_is_rejected(save_checkpoint):
    rebuild, (storage, *_) = torch.ones(2).__reduce_ex__(2)
    path = save_checkpoint([argparse.Namespace(), Call(rebuild, storage, 0, (1000,), (1,), False, {})])
    with pytest.raises(bench.UsageError, match="corrupt"):
        read_checkpoint(path.read_bytes())


@pytest.mark.parametrize(
    ("name", "element_count", "absolute_sum"),
    [
        ("cifar10_abcrown_resnet2b.pth", 112_006, 3261.4474),
        ("cifar10_resnet20-12fca82f.th", 271_098, 21349.5626),
        ("mnist_salman_LPD_MLP_B_0.1.pth", 89_610, 2570.8625),
        ("mnist_smallcnn_trades.pt", 312_202, 12881.8190),
        ("mnist_wk17a_linf0.1.pth", 166_406, 5476.4192),
    ],
)
def test_published_checkpoint_has_the_values_that_torch_reads(shared, name, element_count, absolute_sum):
    checkpoint = read_checkpoint((shared / "checkpoints" / name).read_bytes())
    values = torch.cat([tensor.flatten() for tensor in checkpoint.get("state_dict", checkpoint).values()])
    assert len(values) == element_count
    assert float(values.double().abs().sum()) == pytest.approx(absolute_sum, abs=1e-3)
