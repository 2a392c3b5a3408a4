"""Classes are matched to a model's outputs by name or by a class map, and never by position in a larger model."""

from dataclasses import replace
from pathlib import Path

import pytest

from bench import UsageError
from bench.data.class_map import ClassMap, read_class_map
from bench.data.class_matching import list_imagenet_names, match_classes
from bench.targets.datasets.mnist import MNIST

OUTPUT_NAMES = [("bird",), ("n02099601", "golden retriever", "dog"), ("fish",), ("Cat",)]


def match(classes, output_count=4, output_names=OUTPUT_NAMES, class_map=None):
    return match_classes(replace(MNIST, classes=classes, is_custom=True), output_count, output_names, class_map)


@pytest.mark.parametrize(
    ("classes", "output_names", "expected"),
    [
        (("cat", "Golden_Retriever"), OUTPUT_NAMES, [3, 1]),
        (("bird", "cat", "dog", "fish"), OUTPUT_NAMES, [0, 3, 1, 2]),
        (("bird", "dog", "fish", "kitten"), OUTPUT_NAMES, None),
        (("a", "b", "c", "d"), [], None),
        (("1", "3"), [], [1, 3]),
        (("0", "1"), [], None),
    ],
)
def test_classes_match(classes, output_names, expected):
    assert match(classes, output_names=output_names) == expected


@pytest.mark.parametrize(
    ("classes", "output_names", "message"),
    [
        (("cat", "dog"), [], "2 classes .* 4 outputs.*--class-map"),
        (("cat", "horse"), OUTPUT_NAMES, "no class named 'horse'.*--class-map"),
        (("bird", "cat", "dog", "trout"), OUTPUT_NAMES, "no class named 'trout'"),
        (("dog", "n02099601"), OUTPUT_NAMES, "both map to the output 1"),
        (tuple("01234"), [], "5 classes"),
    ],
)
def test_unmatched_classes_are_rejected(classes, output_names, message):
    with pytest.raises(UsageError, match=message):
        match(classes, output_names=output_names)


def test_imagenet_names():
    names = list_imagenet_names()
    assert match(("n01440764", "n03888257", "golf_ball"), 1000, names) == [0, 701, 574]
    with pytest.raises(UsageError, match=r"\[134, 517\]"):
        match(("crane", "tench"), 1000, names)


def test_numeric_names_out_of_order_get_a_warning(caplog):
    assert match(tuple(sorted(map(str, range(11)))), 11, []) is None
    assert [record.levelname for record in caplog.records if "0, 1, 10, 2" in record.message] == ["WARNING"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("map.csv", "cat,3\ndog,1\n"),
        ("map.csv", '\ufeffMy classes;;\r\n\r\nclass;output;\r\n Cat ;3.0;\r\n"dog";golden retriever;\r\n'),
        ("map.csv", "class,output,note\ncat,3,tabby\ndog,1,\n"),
        ("map.tsv", "3\tcat\n1\tdog\n0\tbird\n"),
        ("map.txt", "bird\ndog\nfish\ncat\n"),
        ("map.JSON", '{"cat": 3, "dog": "n02099601"}'),
        ("map.json", '["bird", "dog", "fish", "cat"]'),
        ("map.json", '{"1": ["n02099601", "dog"], "3": ["n02123045", "cat"]}'),
    ],
)
def test_class_map_forms(name, content):
    Path(name).write_bytes(content.encode())
    assert match(("cat", "dog"), class_map=read_class_map(name, ("cat", "dog"))) == [3, 1]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("map.csv", "cat,3\n", "no entry for 1 of the 2 classes, such as 'dog'"),
        ("map.csv", "cat,3\ndog,1\ndog,2\n", "'dog' several outputs"),
        ("map.json", '{"cat": 3, "dog": 1, "dog": 2}', "'dog' several outputs"),
        ("map.csv", "cat,4\ndog,1\n", "from 0 to 3.* got '4'"),
        ("map.csv", "cat,-1\ndog,1\n", "got '-1'"),
        ("map.txt", "cat\ndog\n", "lists 2 classes, but the model has 4 outputs"),
        ("map.json", "{", "cannot read map.json"),
    ],
)
def test_invalid_class_map_is_rejected(name, content, message):
    Path(name).write_text(content)
    with pytest.raises(UsageError, match=message):
        match(("cat", "dog"), class_map=read_class_map(name, ("cat", "dog")))


def test_only_a_shared_class_map_may_not_apply():
    class_map = ClassMap("map.csv", ("281", "207"))
    assert match(("cat", "dog"), 2, [], class_map._replace(is_shared=True)) is None
    with pytest.raises(UsageError, match="got '281'"):
        match(("cat", "dog"), 2, [], class_map)
