"""Write the API reference, from the docstrings, into the folder given. A missing docstring or a warning fails."""

import sys
import warnings
from pathlib import Path

import pdoc
import pdoc.doc

import flatparam


def undocumented(documented):
    for member in documented.own_members:
        if not member.name.startswith("_"):
            if not member.docstring:
                yield member.fullname
            if isinstance(member, pdoc.doc.Class):
                yield from undocumented(member)


if __name__ == "__main__":
    warnings.filterwarnings("error", module="pdoc")
    modules = flatparam, flatparam.compat
    if missing := [name for module in modules for name in undocumented(pdoc.doc.Module(module))]:
        sys.exit(f"These have no docstring: {', '.join(missing)}")
    pdoc.render.configure(docformat="google", show_source=False)
    pdoc.pdoc("flatparam", output_directory=Path(sys.argv[1]))
