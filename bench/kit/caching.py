"""A cache for the networks that a frozen attack loads."""

from functools import cached_property


class NetworkCache[Key, Network]:
    """A mixin for a frozen dataclass. The cache is not a setting, and `dataclasses.replace` does not copy it."""

    @cached_property
    def _network_cache(self) -> dict[Key, Network]:
        return {}
