"""Find parameters by name, by submodule or by glob."""

import re
import sys
from bisect import bisect_left
from collections.abc import Mapping
from fnmatch import fnmatchcase

from torch import nn

from .._messages import did_you_mean


class NameIndex:
    """A sorted index of parameter names, so that a pattern is tested only against those that start as it does.

    ``aliases`` maps every name of a selectable parameter of ``module`` to its first name; they differ for tied weights.
    ``listing`` is the expression that error messages recommend for listing the names.
    """

    def __init__(self, aliases: Mapping[str, str], module: nn.Module, listing: str = "net.layout.shapes") -> None:
        self._aliases = aliases
        self._module = module
        self._listing = listing
        self._sorted = sorted(aliases)
        self._order = {name: index for index, name in enumerate(dict.fromkeys(aliases.values()))}

    def matching(self, pattern: str) -> list[str]:
        """Return the first names of the parameters that ``pattern`` matches, in order. Raise if there are none."""
        prefix = re.split(r"[*?[]", pattern, maxsplit=1)[0]
        is_glob = prefix != pattern
        start = bisect_left(self._sorted, prefix)
        stop = bisect_left(self._sorted, prefix + chr(sys.maxunicode))
        found = {self._aliases[alias] for alias in self._sorted[start:stop] if _matches(alias, pattern, is_glob)}
        if not found:
            raise ValueError(self._explain_no_match(pattern))
        return sorted(found, key=self._order.__getitem__)

    def _explain_no_match(self, pattern: str) -> str:
        for name, _ in self._module.named_parameters(remove_duplicate=False):
            if _matches(name, pattern, is_glob=True):
                return (
                    f"{pattern!r} matches only frozen parameters, or ones that flatten's only= has left out, such as "
                    f"{name!r}, which cannot train here. Unfreeze them before flatten. Integer parameters and the "
                    "leaves of a split cannot be selected."
                )
        if any(_matches(name, f"*.{pattern}", is_glob=True) for name in self._aliases):
            return f"no parameter matches {pattern!r}, because a name starts at the model. Write '*.{pattern}'."
        submodules = [path for path, _ in self._module.named_modules() if path and path != pattern]
        return (
            f"no parameter matches {pattern!r}.{did_you_mean(pattern, [*self._aliases, *submodules])} "
            f"{self._listing} lists all {len(self._order)} names."
        )


def _matches(name: str, pattern: str, is_glob: bool) -> bool:
    """Return whether ``pattern`` matches all of ``name``, or the path of a module that contains it."""
    if (name + ".").startswith(pattern + "."):
        return True
    return is_glob and (fnmatchcase(name, pattern) or fnmatchcase(name, pattern + ".*"))
