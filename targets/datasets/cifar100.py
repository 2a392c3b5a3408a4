"""CIFAR-100 (Krizhevsky, Nair and Hinton) with its fine labels, from its official Python files, unpacked or not."""

from dataclasses import replace
from functools import partial

from bench.core.dataset import Split, SplitName

from . import cifar10
from .cifar_archives import ArchiveFormat, parse_pickle

CLASS_NAMES = """
apple aquarium_fish baby bear beaver bed bee beetle bicycle bottle bowl boy bridge bus butterfly camel can castle
caterpillar cattle chair chimpanzee clock cloud cockroach couch crab crocodile cup dinosaur dolphin elephant flatfish
forest fox girl hamster house kangaroo keyboard lamp lawn_mower leopard lion lizard lobster man maple_tree motorcycle
mountain mouse mushroom oak_tree orange orchid otter palm_tree pear pickup_truck pine_tree plain plate poppy porcupine
possum rabbit raccoon ray road rocket rose sea seal shark shrew skunk skyscraper snail snake spider squirrel streetcar
sunflower sweet_pepper table tank telephone television tiger tractor train trout tulip turtle wardrobe whale
willow_tree wolf woman worm
"""
PYTHON = ArchiveFormat(
    "cifar-100-python.tar.gz",
    "md5:eb9058c3a382ffc7106e4002c42a8d85",
    "cifar-100-python/{}",
    {"train": "md5:16019d7e3df5f24257cddd939b257f8d", "test": "md5:f0ef6b0ae62326f3e7ffdfab6717acfc"},
    partial(parse_pickle, label_key="fine_labels"),
)


def _find_split(split: SplitName) -> Split | None:
    return PYTHON.find_split([split])


def _load_split(split: SplitName) -> Split:
    return _find_split(split) or PYTHON.download_split([split], cifar10.MIRRORS)


CIFAR100 = replace(
    cifar10.CIFAR10, name="cifar100", classes=tuple(CLASS_NAMES.split()), load=_load_split, find=_find_split
)
"""Photographs of 100 classes, 32x32 color."""
