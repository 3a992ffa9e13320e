"""Writes docs/reference.md from the signatures and docstrings of the public modules.

It reads the source and imports nothing, so it needs no build. A module's `__all__` says what is public. The
exit status is 1 if a public name has no docstring, or with --check if the page is out of date.
"""

import argparse
import itertools
import re
import sys
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path

import griffe

ROOT = Path(__file__).parents[1]
MODULES = (
    "cascadekv",
    "cascadekv.typing",
    "cascadekv.reference",
    "cascadekv.hf",
    "cascadekv.vllm",
    "cascadekv.flashinfer",
    "cascadekv.distributed",
)
LINE_LENGTH = 100
INTRODUCTION = """\
# API reference

`make docs` writes this page from the docstrings. [API](api.md) introduces the calls, with examples."""

#: A heading such as "Args:", and the indented lines below it.
SECTION = re.compile(r"^([A-Z][a-z]+):\n((?: {4}.*\n?)+)", re.MULTILINE)
#: The start of an entry in a section that lists names, such as "k_scale, v_scale: ".
ENTRY = re.compile(r"^([*\w]+(?:, [*\w]+)*): ", re.MULTILINE)


class Reference:
    """The text of the page, and the public names that lack a docstring."""

    def __init__(self, source: Path) -> None:
        self._modules = griffe.load(
            MODULES[0], search_paths=[source], allow_inspection=False
        ).modules_collection
        modules = {name: self._modules[name] for name in MODULES}
        #: For the path at which an object is defined, the first name under which it is exported.
        self._public_names = {name: name for name in modules}
        for module in modules.values():
            for name, member in public_members(module):
                self._public_names.setdefault(member.path, f"{module.path}.{name}")
        self.undocumented: list[str] = []
        blocks = (block for module in modules.values() for block in self._module(module))
        self.text = "\n\n".join([INTRODUCTION, " · ".join(map(link, modules)), *filter(None, blocks)]) + "\n"

    def _module(self, module: griffe.Module) -> Iterator[str]:
        yield heading(2, module.path)
        yield self._required_docstring(module.path, module)
        self.undocumented += [
            f"{module.path}.{name}" for name in module.exports or () if name not in module.members
        ]
        members = sorted(public_members(module), key=lambda pair: pair[0])
        yield " · ".join(link(self._public_names[member.path], name) for name, member in members)
        for name, member in members:
            if self._public_names[member.path] == (path := f"{module.path}.{name}") and not member.is_module:
                yield heading(3, path)
                yield from self._entry(path, member)

    def _entry(self, path: str, member: griffe.Object) -> Iterator[str]:
        name = path.rpartition(".")[2]
        if isinstance(member, griffe.Class):
            yield from self._class(path, member)
        elif isinstance(member, griffe.Function):
            yield code(signature(name, member))
            yield self._required_docstring(path, member)
            yield from self._unpacked_options(member)
        elif isinstance(member, griffe.Attribute):
            is_alias = str(member.annotation) == "TypeAlias"
            yield code(f"{name} = {member.value}") if is_alias else ""
            yield self._required_docstring(path, member)

    def _class(self, path: str, class_: griffe.Class) -> Iterator[str]:
        init = resolved(class_.all_members["__init__"]) if "__init__" in class_.all_members else None
        if isinstance(init, griffe.Function) and self._takes_public_types(init):
            yield code(signature(f"class {class_.name}", init))
        else:
            bases = ", ".join(str(base) for base in class_.bases if self._is_public(base))
            yield code(f"class {class_.name}({bases})" if bases else f"class {class_.name}")
        yield self._required_docstring(path, class_)
        members = list(public_members(class_))
        yield "\n".join(
            self._field(f"{path}.{name}", member)
            for name, member in members
            if isinstance(member, griffe.Attribute)
        )
        for name, member in members:
            if not member.is_attribute:
                yield heading(4, f"{path}.{name}")
                yield from self._entry(f"{path}.{name}", member)

    def _field(self, path: str, field: griffe.Attribute) -> str:
        """A plain field may do with its name and type, but a property needs a docstring."""
        text = self._required_docstring(path, field) if "property" in field.labels else docstring(field)
        label = f"{field.name}: {field.annotation}" if field.annotation else field.name
        return f"- `{label}`" + (f": {' '.join(text.split())}" if text else "")

    def _unpacked_options(self, function: griffe.Function) -> Iterator[str]:
        """Names the keywords of `**options: Unpack[SomeTypedDict]`."""
        for parameter in function.parameters:
            annotation = parameter.annotation
            if isinstance(annotation, griffe.ExprSubscript) and annotation.canonical_name == "Unpack":
                assert isinstance(annotation.slice, griffe.Expr)
                options = resolved(self._modules[annotation.slice.canonical_path])
                keywords = ", ".join(f"`{name}`" for name, _ in public_members(options))
                path = self._public_names.get(options.path)
                source = f" the fields of {link(path, options.name)}:" if path else ""
                yield f"`**{parameter.name}` takes{source} {keywords}."

    def _takes_public_types(self, init: griffe.Function) -> bool:
        """If not, users get their instances from a function, and never call the class."""
        annotations = [one.annotation for one in init.parameters if isinstance(one.annotation, griffe.Expr)]
        return all(self._is_public(part) for one in annotations for part in one.iterate(flat=True))

    def _is_public(self, name: str | griffe.Expr) -> bool:
        """False for one of the package's classes that no module exports."""
        if not isinstance(name, griffe.ExprName) or not name.canonical_path.startswith(f"{MODULES[0]}."):
            return True
        target = resolved(self._modules[name.canonical_path])
        return not target.is_class or target.path in self._public_names

    def _required_docstring(self, path: str, member: griffe.Object) -> str:
        if not (text := docstring(member)):
            self.undocumented.append(path)
        return text


def resolved(member: griffe.Object | griffe.Alias) -> griffe.Object:
    """The definition behind an imported or inherited name."""
    return member.final_target if isinstance(member, griffe.Alias) else member


def public_members(owner: griffe.Object) -> Iterator[tuple[str, griffe.Object]]:
    """A class's own members come first, in the order of the source, and then the inherited ones."""
    for name in {**owner.members, **owner.inherited_members}:
        member = owner.all_members[name]
        if member.is_public and not name.startswith("_"):
            yield name, resolved(member)


def docstring(member: griffe.Object) -> str:
    """As Markdown. The `#:` comment above an attribute counts as its docstring."""
    if member.docstring is not None:
        return SECTION.sub(section_as_markdown, member.docstring.value)
    if not member.is_attribute or member.lineno is None:
        return ""
    above = (line.strip() for line in reversed(member.module.lines[: member.lineno - 1]))
    comment = list(itertools.takewhile(lambda line: line.startswith("#:"), above))
    return "\n".join(line.removeprefix("#:").strip() for line in reversed(comment))


def section_as_markdown(section: re.Match[str]) -> str:
    title, body = section[1], textwrap.dedent(section[2])
    if title in ("Args", "Attributes", "Raises"):
        body = ENTRY.sub(lambda entry: f"- `{entry[1].replace(', ', '`, `')}`: ", body)
    return f"**{title}**\n\n{body}"


def signature(name: str, function: griffe.Function) -> str:
    kinds, parts = griffe.ParameterKind, []
    has_star = False
    for parameter in function.parameters:
        if parameter.name in ("self", "cls"):
            continue
        if parameter.kind is kinds.keyword_only and not has_star:
            parts.append("*")
        has_star |= parameter.kind in (kinds.keyword_only, kinds.var_positional)
        stars = "*" * (parameter.kind is kinds.var_positional) + "**" * (parameter.kind is kinds.var_keyword)
        annotation = "" if parameter.annotation is None else f": {parameter.annotation}"
        default = "" if parameter.default is None or stars else f" = {parameter.default}"
        parts.append(f"{stars}{parameter.name}{annotation}{default}")
    start = f"@staticmethod\n{name}" if "staticmethod" in function.labels else name
    returns = "" if function.returns is None or function.name == "__init__" else f" -> {function.returns}"
    if len(f"{name}({', '.join(parts)}){returns}") <= LINE_LENGTH:
        return f"{start}({', '.join(parts)}){returns}"
    return "\n".join([f"{start}(", *(f"    {part}," for part in parts), f"){returns}"])


def code(text: str) -> str:
    return f"```py\n{text}\n```"  # The tests run the blocks that are marked "python".


def link(path: str, label: str | None = None) -> str:
    return f"[`{label or path}`](#{anchor(path)})"


def anchor(path: str) -> str:
    """Anchors ignore case, so a capital is marked: `Plan` and `plan` are both public."""
    return re.sub(r"\.(?=[A-Z])", "-type-", path).replace(".", "-").lower()


def heading(level: int, path: str) -> str:
    return f'<a name="{anchor(path)}"></a>\n\n{"#" * level} `{path}`'


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="compare with the page, and write nothing")
    parser.add_argument("--source", type=Path, default=ROOT / "python", help="the folder of the package")
    parser.add_argument("--page", type=Path, default=ROOT / "docs" / "reference.md")
    arguments = parser.parse_args(argv)

    reference = Reference(arguments.source)
    problems = [f"{path} is public but has no docstring" for path in reference.undocumented]
    if not arguments.check:
        arguments.page.write_text(reference.text, encoding="utf-8")
    elif not arguments.page.exists() or arguments.page.read_text(encoding="utf-8") != reference.text:
        problems.append(f"{arguments.page} is out of date; run make docs")
    for problem in problems:
        print(problem, file=sys.stderr)
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
