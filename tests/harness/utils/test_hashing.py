"""A run id follows the code of an attack, and not its comments or docstrings."""

import importlib
from pathlib import Path

import pytest

from bench.utils import hashing

PLAIN_SOURCE = """import bench
from offsets import get_offset

class Shift(bench.Attack):
    scale = 0.5

    def run(self, model, batch):
        class Local:
            sign = 1

        def shift(images):
            return images + get_offset() * self.scale * Local.sign

        if len(batch) > 1:
            return shift(batch.images).clamp(0, 1)
        return batch.images
"""
DOCUMENTED_SOURCE = '''"""A module."""
import bench
from offsets import get_offset  # A comment.

class Shift(bench.Attack):
    """A class."""

    scale = 0.5
    """An attribute."""

    def run(self, model, batch):
        """A method."""
        # A comment.
        class Local:
            """A nested class."""
            sign = 1

        def shift(images):
            """A nested function."""
            return images + get_offset() * self.scale * Local.sign

        if len(batch) > 1:
            # A comment.
            return shift(batch.images).clamp(0, 1)
        return batch.images
'''


def test_only_a_code_edit_changes_the_run_id_and_attack_hash(run):
    def get_identity(source, helper_body):
        Path("shift.py").write_text(source)
        Path("offsets.py").write_text(f"def get_offset():\n    {helper_body}\n")
        row = run("shift.py:Shift", samples=5)
        return {row.run_id, row.attack_hash}

    identity = get_identity(PLAIN_SOURCE, "return 0.1")
    assert get_identity(DOCUMENTED_SOURCE, '"""A helper."""\n    return 0.1  # A comment.') == identity
    assert get_identity(PLAIN_SOURCE, "return 0.2").isdisjoint(identity)
    assert get_identity(PLAIN_SOURCE.replace("sign = 1", "sign = -1"), "return 0.1").isdisjoint(identity)


def test_code_without_a_file_is_hashed_without_its_docstring():
    def hash_function(body):
        namespace = {"__name__": "notebook"}
        exec(f"def function(x):\n    {body}", namespace)
        return hashing.hash_code([namespace["function"]])

    assert hash_function("return x + 0.5") == hash_function('"Text."\n    return x + 0.5')
    bodies = ["return x + 0.5", "return x + 0.25", "return x - 0.5", "return x.real + 0.5", "return 'Text.'"]
    assert len(set(map(hash_function, bodies))) == len(bodies)


@pytest.mark.parametrize(
    ("module", "expected"),
    [("bench.kit.pgd", True), ("bench.training.optimizers", True), ("bench.attacks.bim", True), ("bench.cli", False)],
)
def test_shared_algorithms_are_part_of_an_attack(module, expected):
    assert hashing._is_first_party(module, "plugin", ()) == expected


def test_library_of_another_environment_is_not_part_of_the_hash(tmp_path, monkeypatch):
    library = tmp_path / "other" / "site-packages" / "layered_library.py"
    library.parent.mkdir(parents=True)
    library.write_text("VALUE = 1\n")
    (tmp_path / "layered_plugin.py").write_text("def load():\n    import layered_library\n")
    for directory in (tmp_path, library.parent):
        monkeypatch.syspath_prepend(directory)
    load = importlib.import_module("layered_plugin").load
    digest = hashing.hash_code([load])
    library.write_text("VALUE = 2\n")
    assert hashing.hash_code([load]) == digest
