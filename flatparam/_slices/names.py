"""Find parameters by name, by submodule or by glob."""

import re
from bisect import bisect_left
from collections.abc import Mapping
from fnmatch import fnmatchcase

from torch import nn

from .._messages import did_you_mean


class NameIndex:
    """An index over ``aliases``, which maps every name of a parameter of ``module`` to its first."""

    def __init__(self, aliases: Mapping[str, str], module: nn.Module, listing: str = "net.layout.shapes") -> None:
        self._aliases, self._module, self._listing = aliases, module, listing
        self._sorted = sorted(aliases)
        self._rank = {name: rank for rank, name in enumerate(dict.fromkeys(aliases.values()))}

    def matching(self, pattern: str) -> list[str]:
        """The first names of the parameters that ``pattern`` matches, whole or up to a dot, in order. Never none."""
        literal = re.split(r"[*?[]", pattern, maxsplit=1)[0]
        near = self._sorted[bisect_left(self._sorted, literal) : bisect_left(self._sorted, literal + "\U0010ffff")]
        found = {self._aliases[alias] for alias in near if _matches(alias, pattern, literal != pattern)}
        if found:
            return sorted(found, key=self._rank.__getitem__)
        everything = self._module.named_parameters(remove_duplicate=False)
        if frozen := [name for name, _ in everything if _matches(name, pattern, True)]:
            raise ValueError(
                f"{pattern!r} matches only frozen parameters, such as {frozen[0]!r}, which cannot train here. "
                "Unfreeze them before flatten. Integer parameters and the leaves of a split cannot be selected."
            )
        known = [*self._aliases, *(path for path, _ in self._module.named_modules() if path and path != pattern)]
        raise ValueError(
            f"no parameter matches {pattern!r}.{did_you_mean(pattern, known)} "
            f"{self._listing} lists all {len(self._rank)} names."
        )


def _matches(name: str, pattern: str, is_glob: bool) -> bool:
    if (name + ".").startswith(pattern + "."):
        return True
    return is_glob and (fnmatchcase(name, pattern) or fnmatchcase(name, pattern + ".*"))
