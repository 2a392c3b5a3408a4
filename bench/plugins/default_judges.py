"""Which judge applies where the user names none, and which judge's rates are only estimates."""

from collections.abc import Collection

from bench.plugins import registry

BUNDLED_JUDGE = "panel"
"""The judge that needs no download."""
PREFERRED_JUDGE = "dinov2"
"""The judge of generated images, on a dataset that has it."""
TRAINED_JUDGE = "trained"
"""The judge of generated images on a dataset that has neither. Its entry point takes the dataset and a device."""


def list_default_judges(dataset: str, *, has_generator: bool) -> list[str]:
    """Return the registered default judges of `dataset`, in order of preference.

    No ranking of bounded attacks depends on a judge, so without a generator the slower `PREFERRED_JUDGE` is omitted.
    """
    names = (PREFERRED_JUDGE, BUNDLED_JUDGE) if has_generator else (BUNDLED_JUDGE,)
    return [name for name in names if name in registry.list_entry_points("judges", dataset)]


def select_stored_judge(names: Collection[str]) -> str | None:
    """Return `PREFERRED_JUDGE` if it is among a run's judges `names`, or else the first of them, or None."""
    return PREFERRED_JUDGE if PREFERRED_JUDGE in names else next(iter(names), None)


def is_estimate(judge: str | None, dataset: str) -> bool:
    """Return whether the rates of `judge` only estimate those of `PREFERRED_JUDGE`."""
    return judge == BUNDLED_JUDGE and PREFERRED_JUDGE in registry.list_entry_points("judges", dataset)
