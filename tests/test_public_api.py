"""Public names are kept for good. Changing ``public_api.txt`` is a promise, or a break."""

import ast
import inspect
import re
from graphlib import TopologicalSorter
from pathlib import Path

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


def test_every_public_name_documents_its_arguments_and_has_an_example():
    for value in [getattr(fp, name) for name in fp.__all__ if name != "compat"]:
        text, arguments = (
            inspect.getdoc(value),
            inspect.signature(value).parameters if inspect.isfunction(value) else (),
        )
        assert ">>>" in text, value
        assert [name for name in arguments if f"{name}:" not in text and f"``{name}" not in text] == [], value


def test_nothing_is_public_by_accident():
    assert {name for name in vars(fp) if not name.startswith("_")} - {"transformers"} == set(fp.__all__)


# Each may import only what comes before it.
ORDER = ["_errors", "_changes", "_torch", "_selection", "_ops", "_call", "_split", "_backward", "_flat", "_ranks"]
ORDER += ["_optim", "_unroll.step", "_recompute", "_unroll", "compat", "_formats", "transformers"]
SOURCES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts): ast.parse(path.read_text())
    for path in PACKAGE.rglob("*.py")
    if path.name != "__init__.py"
}


def imports(name):
    """With those that are only for type checking."""
    for node in ast.walk(SOURCES[name]):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = ".".join([*name.split(".")[: -node.level], *filter(None, [node.module])])
            yield from [base] if base in SOURCES else [f"{base}.{alias.name}" for alias in node.names]


def layer_of(name):
    return next(layer for layer in ORDER if (name + ".").startswith(layer + "."))


def test_imports_point_one_way():
    for name in SOURCES:
        layer = layer_of(name)
        below = ORDER[: ORDER.index(layer)]
        assert {layer_of(other) for other in imports(name)} <= {layer, *below}, name
    assert set(TopologicalSorter({name: set(imports(name)) for name in SOURCES}).static_order()) == set(SOURCES)


# Python's own, and those names of torch's that are so well known that a wrapper would only hide them.
STABLE = {
    "_replace",
    "_getframe",
    "_is_owned",
    "_parameters",
    "_buffers",
    "_modules",
    "_forward_pre_hooks",
    "_forward_cls",
}
STABLE |= {"_apply", "_save_to_state_dict", "_weight_norm", "_safe_softmax", "_scaled_dot_product_attention_math"}


def test_no_file_reads_private_attributes_that_it_does_not_own():
    """So torch's private names stay in _torch."""
    for name, tree in SOURCES.items():
        private = [n for n in ast.walk(tree) if isinstance(n, ast.Attribute) and re.match("_(?!_)", n.attr)]
        own = {node.attr for node in private if ast.unparse(node.value) in ("self", "super()")}
        own |= {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
        foreign = {node.attr for node in private} - own - STABLE
        assert layer_of(name) == "_torch" or not foreign, (name, foreign)
