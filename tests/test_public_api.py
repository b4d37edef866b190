"""Public names are kept for good. Changing ``public_api.txt`` is a promise, or a break."""

import ast
import inspect
import re
from pathlib import Path

import pytest

import flatparam as fp

PACKAGE = Path(fp.__file__).parent


def signature(function):
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(parameters))


def listing():
    public = {name: getattr(fp, name) for name in fp.__all__ if name != "compat"}
    for name, value in (public | {f"compat.{name}": getattr(fp.compat, name) for name in fp.compat.__all__}).items():
        yield name + ("" if value is fp.Rule else signature(value))
        for key, member in vars(value).items() if inspect.isclass(value) else ():
            if not key.startswith("_"):
                yield f"{name}.{key}" + (signature(member) if callable(member) else "")


def test_names_and_signatures():
    assert list(listing()) == Path(__file__).with_name("public_api.txt").read_text().splitlines()


def test_nothing_is_public_by_accident():
    assert {name for name in vars(fp) if not name.startswith("_")} == set(fp.__all__)


MAY_IMPORT = {"_torch": set(), "_core": {"_torch"}} | {
    feature: {"_core", "_torch"} for feature in ("_partial", "_inner", "_backward")
}


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_imports_point_one_way(layer):
    nodes = [node for path in (PACKAGE / layer).glob("*.py") for node in ast.walk(ast.parse(path.read_text()))]
    imported = {node.module.split(".")[0] for node in nodes if isinstance(node, ast.ImportFrom) and node.level == 2}
    assert nodes
    assert imported == MAY_IMPORT[layer]


def test_private_torch_names_stay_in_one_place():
    private = re.compile(r"(?<![.\w])torch\._|\._(parameters|buffers|modules|version|forward_hooks)\b")
    users = {path.parent.name for path in PACKAGE.rglob("*.py") if private.search(path.read_text())}
    assert users == {"_torch"}
