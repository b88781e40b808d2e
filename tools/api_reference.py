"""Writes docs/api.md from the docstrings: `make docs`.

It parses the source and imports only `mtf_bert` itself, so the page is the same on every Python and TensorFlow.
"""

import ast
import inspect
import itertools
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

import mtf_bert

_SOURCE = Path(mtf_bert.__file__).parent
_WIDTH = 100
_SECTIONS = {
    "Training": ("pretrain", "finetune", "distill", "RunResult"),
    "Using a model": ("load", "Encoder", "Encoded", "Evaluation", "Difference"),
    "Your own task": ("Task", "TaskOutput", "Loss", "ExtraEncoder", "Context", "Tokenizer", "Trained"),
    "Your own graph": (
        "BertConfig",
        "BertModel",
        "Pretrained",
        "create_optimizer",
        "QuickMeshImpl",
        "register_layout",
        "SimulatedTPU",
    ),
    "Errors": ("UserError",),
}
_HANDED_TO_USERS = {
    "Encoder": "serving.encoder",
    "Encoded": "serving.encoder",
    "Evaluation": "serving.bootstrap",
    "Difference": "serving.bootstrap",
    "Context": "graph.context",
    "Tokenizer": "tokenization.tokenizer",
    "Trained": "graph.task",
}
_NOTES = {
    "pretrain": "[Settings](settings.md#run_pretraining) lists the flags.",
    "finetune": "[Settings](settings.md#mtf-bert-finetune) lists the flags.",
    "distill": "[Distilling](distilling.md) says what each kind of teacher teaches.",
    "BertConfig": "[Settings](settings.md#model-config) lists the keys.",
}
_INTRODUCTION = """# Python API

Generated from the docstrings by `make docs`.

Names that start with `mtf_bert.` are imported from the package. The other classes are handed to you, so you need not
construct them. `mtf` and `tf` are Mesh-TensorFlow and `tensorflow.compat.v1`, from `mtf_bert.compat`."""


def _parse(module: str) -> ast.Module:
    return ast.parse((_SOURCE / f"{module.replace('.', '/')}.py").read_text(encoding="utf-8"))


def _exported() -> dict[str, str]:
    """Returns the module that defines each name in `__all__`."""
    imports = (node for node in ast.walk(_parse("__init__")) if isinstance(node, ast.ImportFrom))
    homes = {alias.name: str(node.module).removeprefix("mtf_bert.") for node in imports for alias in node.names}
    return {name: homes[name] for name in mtf_bert.__all__}


def _annotation(node: ast.expr | None) -> str:
    if node is None:
        return ""
    return str(node.value) if isinstance(node, ast.Constant) else ast.unparse(node)


def _parameter(argument: ast.arg, default: ast.expr | None = None, stars: str = "") -> str:
    value = f" = {ast.unparse(default)}" if default else ""
    return f"{stars}{argument.arg}: {_annotation(argument.annotation)}{value}"


def _parameters(arguments: ast.arguments) -> list[str]:
    """Returns the parameters as they are written, without `self`, `cls` and private ones."""
    defaults = [*[None] * (len(arguments.args) - len(arguments.defaults)), *arguments.defaults]
    shown = list(map(_parameter, arguments.args, defaults))
    if arguments.vararg or arguments.kwonlyargs:
        shown.append(_parameter(arguments.vararg, stars="*") if arguments.vararg else "*")
    shown += map(_parameter, arguments.kwonlyargs, arguments.kw_defaults)
    if arguments.kwarg:
        shown.append(_parameter(arguments.kwarg, stars="**"))
    return [each for each in shown if not each.startswith(("self:", "cls:", "_"))]


def _code(start: str, parameters: list[str], end: str = "") -> str:
    line = f"{start}({', '.join(parameters)}){end}" if parameters or end else start
    if len(line) > _WIDTH:
        line = f"{start}(\n" + "".join(f"    {each},\n" for each in parameters) + f"){end}"
    return f"```text\n{line}\n```"


def _prose(node: ast.FunctionDef | ast.ClassDef) -> str:
    """Returns a docstring as Markdown, with its `Args:` section as a list."""
    docstring = ast.get_docstring(node)
    if not docstring:
        raise ValueError(f"{node.name} is public, and needs a docstring.")
    text, _, arguments = docstring.partition("\nArgs:\n")
    entries = re.findall(r"^(\S[^:]*): (.*(?:\n .*)*)", textwrap.dedent(arguments), re.MULTILINE)
    items = [f"- `{names.replace(', ', '`, `')}`: {' '.join(meaning.split())}" for names, meaning in entries]
    return "\n".join([text, *items])


def _fields(node: ast.ClassDef) -> Iterator[tuple[ast.AnnAssign, str]]:
    """Yields each field that a docstring follows, with that docstring."""
    for field, after in itertools.pairwise(node.body):
        if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr) and isinstance(after.value, ast.Constant):
            yield field, " ".join(inspect.cleandoc(str(after.value.value)).split())


def _field_row(field: ast.AnnAssign, meaning: str) -> str:
    default = ast.unparse(field.value) if field.value else ""
    default = default.replace("field(default_factory=dict)", "{}").replace(
        "field(default_factory=list, repr=False)", "[]"
    )
    cells = [
        f"`{each}`" if each else "" for each in (ast.unparse(field.target), _annotation(field.annotation), default)
    ]
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in (*cells, meaning)) + " |"


def _signature(name: str, node: ast.FunctionDef) -> str:
    decorators = [ast.unparse(each).rpartition(".")[2] for each in node.decorator_list]
    if "property" in decorators:
        return _code(f"{name}: {_annotation(node.returns)}  # a property", [])
    start = "".join(f"@{each}\n" for each in decorators) + name
    return _code(start, _parameters(node.args), f" -> {_annotation(node.returns)}")


def _entry(name: str, module: str, is_exported: bool) -> Iterator[str]:
    """Yields the paragraphs that describe one function or class."""
    definitions = (each for each in _parse(module).body if isinstance(each, ast.FunctionDef | ast.ClassDef))
    node = next(each for each in definitions if each.name == name)
    full_name, notes = "mtf_bert." * is_exported + name, [_NOTES[name]] if name in _NOTES else []
    yield f"### {name}"
    if isinstance(node, ast.FunctionDef):
        yield from (_signature(full_name, node), _prose(node), *notes)
        return
    methods = {each.name: each for each in node.body if isinstance(each, ast.FunctionDef)}
    if is_exported and "__init__" in methods:
        yield _code(full_name, _parameters(methods["__init__"].args))
    elif is_exported:
        yield _code(f"class {full_name}", list(map(ast.unparse, node.bases)))
    yield from (_prose(node), *notes)
    if rows := list(itertools.starmap(_field_row, _fields(node))):
        yield "\n".join(["| Field | Type | Default | Meaning |", "| --- | --- | --- | --- |", *rows])
    for method in methods.values():
        if method.name[0].islower():  # neither a private one, nor one that only Mesh-TensorFlow calls
            yield from (f"#### {name}.{method.name}", _signature(method.name, method), _prose(method))


def reference() -> str:
    exported = _exported()
    homes = exported | _HANDED_TO_USERS
    if unplaced := homes.keys() - set(itertools.chain(*_SECTIONS.values())):
        raise ValueError(f"give {', '.join(sorted(unplaced))} a section in tools/api_reference.py.")
    contents = [
        f"- **{title}**: " + ", ".join(f"[{name}](#{name.lower()})" for name in names)
        for title, names in _SECTIONS.items()
    ]
    paragraphs = [_INTRODUCTION, "\n".join(contents)]
    for title, names in _SECTIONS.items():
        paragraphs.append(f"## {title}")
        for name in names:
            paragraphs += _entry(name, homes[name], name in exported)
    return "\n\n".join(paragraphs)


if __name__ == "__main__":
    print(reference())
