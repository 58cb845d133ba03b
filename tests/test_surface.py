"""All that users may rely on, against the list in surface.txt.

A line that goes or changes breaks somebody. To accept a new list: python tests/test_surface.py > tests/surface.txt
"""

import os
import re
import tempfile
import urllib.request
from pathlib import Path
from unittest import mock

import griffe
from prometheus_client.parser import text_string_to_metric_families

import tensorway
from command_tree import commands
from support import Node, reserve_port

SOURCE = Path(__file__).parents[1] / "src"
# Only the names in these modules' __all__ are public.
MODULES = [
    "tensorway",
    *(f"tensorway.{name}" for name in ("aio", "ucx", "sync", "shards", "runs", "weights")),
    *(f"tensorway.engines.{name}" for name in ("transformers", "vllm", "sglang", "lmcache")),
    *(f"tensorway.compat{name}" for name in ("", ".eic", ".file_transfer", ".webdatamodule")),
]
# A function or a method gives these, so their constructors are not public.
GIVEN = {"Version", "Cache", "LocalNode", "RayNodes", "Results", "Region", "Receipt", "PushReport"}
PROTOCOLS = {f"__{name}__" for name in ("init", "enter", "len", "iter", "getitem", "contains", "bool", "eq")}
KINDS = griffe.ParameterKind


def signature(function):
    parts = []
    for each in function.parameters:
        if each.kind is KINDS.keyword_only and not any(part.startswith("*") for part in parts):
            parts.append("*")
        if stars := {KINDS.var_positional: "*", KINDS.var_keyword: "**"}.get(each.kind):
            parts.append(stars + each.name)
        elif each.name not in ("self", "cls"):
            parts.append(each.name if each.default is None else f"{each.name}={each.default}")
    return f"({', '.join(parts)})"


def describe(path, thing):
    if thing.is_function:
        yield path + signature(thing)
    elif thing.is_class:
        bases = [str(base) for base in thing.bases if str(base) != "ChildNode"]
        yield f"class {path}({', '.join(bases)})".removesuffix("()")
        for name, member in sorted(thing.all_members.items()):
            if name == "__init__" and (thing.name in GIVEN or path.endswith("Error")):
                continue
            if any(base.endswith("Enum") for base in bases) and member.is_attribute:
                yield f"    {name} = {member.value}"
            elif not name.startswith("_") or name in PROTOCOLS:
                yield from describe(f"    {name}", member)
    else:
        yield path


def python_surface():
    package = griffe.load("tensorway", search_paths=[SOURCE], allow_inspection=False)
    for name in MODULES:
        module = package[name.partition(".")[2]] if "." in name else package
        for public in sorted(map(str, module.exports)):
            yield from describe(f"{name}.{public}", module[public])


def command_surface():
    for words, command in commands().items():
        yield " ".join(["tensorway", *words])
        for each in command.params:
            names = each.metavar if each.param_type_name == "argument" else ", ".join(each.opts + each.secondary_opts)
            value = "" if each.param_type_name == "argument" or each.is_flag else f" {each.metavar or 'CHOICE'}"
            repeats = "..." if each.multiple or each.nargs != 1 else ""
            default = "" if each.default is None or each.default is False else f" = {each.default!s}"
            yield f"    {names}{value}{repeats}{default}".rstrip()


def found(pattern, files):
    return sorted({match for file in SOURCE.glob(files) for match in re.findall(pattern, file.read_text())})


def variables():
    spelt_out = found(r"TENSORWAY_[A-Z_]*[A-Z]\b", "**/*.py")
    return sorted({*spelt_out, *(f"TENSORWAY_{name}" for name in found(r'variable\("([A-Z_]+)"\)', "**/*.py"))})


def served():
    """A real node's metrics and statistics. The metrics that only a cluster's member has come from the source."""
    port = reserve_port()
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, TENSORWAY_HOME=folder):
        flags = ["--disk", f"{folder}/disk", "--disk-size", "1MiB", "--metrics-listen", f"127.0.0.1:{port}"]
        node = Node(Path(folder, "state"), "1MiB", flags)
        node.start()
        try:
            with tensorway.connect(node.address, timeout=60) as cache:
                assert cache.put(["key"], [b"value"]).ok
                stats = cache.stats()
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                f"http://127.0.0.1:{port}/metrics"
            ) as page:
                families = list(text_string_to_metric_families(page.read().decode()))
        finally:
            node.kill()
    samples = [sample for family in families for sample in family.samples if sample.name.startswith("tensorway_")]
    metrics = {" ".join([sample.name, *sorted(sample.labels)]) for sample in samples}
    metrics |= {
        f"tensorway_{name}" for name in found(r'_family\("((?:cluster|etcd)_\w+)"', "tensorway/node/metrics.py")
    }
    fields = [*stats, *(f"disk.{name}" for name in stats["disk"])]
    fields += [f"transports.*.{name}" for name in stats["transports"]["tcp"]]
    return {"Metrics, with their labels": sorted(metrics), "Statistics": sorted(fields)}


def surface():
    sections = {
        "Python": python_surface(),
        "Commands": command_surface(),
        "Variables": variables(),
        "HTTP routes": found(r'== "(/\w+)"', "tensorway/node/metrics.py"),
        **served(),
    }
    return "\n".join(f"# {title}\n" + "".join(f"{line}\n" for line in lines) for title, lines in sections.items())


def test_the_surface_is_the_listed_one():
    assert surface().splitlines() == Path(__file__).with_name("surface.txt").read_text().splitlines()


def test_each_variable_is_in_the_manual():
    manual = "".join(page.read_text() for page in SOURCE.parent.glob("docs/*.md"))
    assert [name for name in variables() if not re.search(rf"\b{name}\b", manual)] == []


if __name__ == "__main__":
    print(surface(), end="")
