"""The rules of docs/architecture.md that the import contracts cannot express."""

import ast
import graphlib
import importlib.util
from collections import Counter

from support.paths import ROOT

FILES = {
    path.relative_to(ROOT): ast.parse(path.read_text())
    for folder in ("gputrace", "cli", "exporters", "dashboards")
    for path in (ROOT / folder).rglob("*.py")
}


def nodes(*kinds):
    return [(path, node) for path, tree in FILES.items() for node in ast.walk(tree) if isinstance(node, kinds)]


def module_of(path):
    parts = path.with_suffix("").parts
    return ".".join(parts if parts[0] == "gputrace" else ("gputrace", *parts)).removesuffix(".__init__")


def test_no_two_classes_share_a_name():
    assert [name for name, count in Counter(node.name for _, node in nodes(ast.ClassDef)).items() if count > 1] == []


def test_no_files_import_each_other_in_a_circle():
    modules = {module_of(path) for path in FILES}
    graph = graphlib.TopologicalSorter()
    for path, node in nodes(ast.ImportFrom):
        base = importlib.util.resolve_name("." * node.level + (node.module or ""), module_of(path.parent / "__init__"))
        imported = {f"{base}.{name.name}" if f"{base}.{name.name}" in modules else base for name in node.names}
        graph.add(module_of(path), *(imported & modules) - {module_of(path)})
    graph.prepare()  # raises, and names the files of a circle


def test_only_the_span_changes_its_stage():
    setters = {str(path) for path, node in nodes(ast.Attribute) if (node.attr, type(node.ctx)) == ("stage", ast.Store)}
    assert setters == {"gputrace/core/span.py", "gputrace/core/span_fields.py"}  # the second gives the first stage


def test_in_the_traced_program_one_file_starts_threads_and_one_hooks_forks():
    def users(*names):
        called = [(path, ast.unparse(node.func).rpartition(".")[2]) for path, node in nodes(ast.Call)]
        found = {path for path, name in called if name in names}
        return {str(path) for path in found if path.parts[0] != "cli" and "analysis" not in path.parts}

    assert users("register_at_fork") == {"gputrace/process/fork.py"}
    assert users("Thread", "start_new_thread") <= {"gputrace/process/threads.py"}


def test_every_module_says_what_it_is():
    assert [str(path) for path, tree in FILES.items() if not ast.get_docstring(tree)] == []
