import contextlib
import dataclasses
import datetime
import sys
from collections.abc import Callable, Iterator
from typing import Annotated

import typer

from tensorway import settings, weights
from tensorway.cli.common import AddressOption, JsonOption, print_json, print_table
from tensorway.units import format_size
from tensorway.weights import catalog

app = typer.Typer(no_args_is_help=True, help="Publish and fetch versions of a model's weights.")

NameArgument = Annotated[str, typer.Argument(metavar="NAME", help="The name of the weights, such as policy.")]
_DIGEST_SHOWN = 12


@app.command()
def publish(
    name: NameArgument,
    folder: Annotated[str, typer.Argument(metavar="FOLDER", help="A Hugging Face folder with safetensors files.")],
    keep: Annotated[int, typer.Option(metavar="COUNT", help="Versions that are never evicted.")] = 2,
    replicas: Annotated[int, typer.Option(metavar="COUNT", help="Nodes that hold each version.")] = 1,
    address: AddressOption = None,
    as_json: JsonOption = False,
) -> None:
    """Publish a folder's weights, configuration and tokenizer as the next version.

    \b
    Example:
      tensorway weights publish policy checkpoints/step-100
    """
    with (
        weights.Publisher(name, address, keep=keep, replicas=replicas) as publisher,
        _progress("Publishing") as progress,
    ):
        from tensorway.weights.folders import publish_folder

        version = publish_folder(publisher, settings.typed_path(folder), progress)
    _report(name, version, f"published, {format_size(version.delta_bytes)} of it new", as_json)


@app.command()
def fetch(
    name: NameArgument,
    folder: Annotated[str, typer.Argument(metavar="FOLDER", help="Where to write it. An earlier fetch is replaced.")],
    version: Annotated[int | None, typer.Option(metavar="NUMBER", help="Default: the newest.")] = None,
    address: AddressOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write a version as a Hugging Face folder. If the folder holds a recent one, only the changes are fetched.

    \b
    Example:
      tensorway weights fetch policy models/policy
    """
    with weights.Subscriber(name, address) as subscriber, _progress("Fetching") as progress:
        from tensorway.weights.folders import fetch_folder

        fetched = fetch_folder(subscriber, settings.typed_path(folder), version, progress)
    _report(name, fetched, f"written, {format_size(fetched.fetched_bytes)} of it fetched", as_json)


@app.command()
def ls(address: AddressOption = None, as_json: JsonOption = False) -> None:
    """List the names and the versions that they keep.

    \b
    Example:
      tensorway weights ls
    """
    found = catalog.kept_versions(address)
    if as_json:
        print_json(
            [
                {"name": name, **_fields(each.version()), "published_at": _time(each.published_at)}
                for name, manifests in found.items()
                for each in manifests
            ]
        )
        return
    rows = [["NAME", "DIGEST", "PUBLISHED", "VERSION", "SIZE", "DELTA"]]
    for name, manifests in found.items():
        for each in manifests:
            sizes = map(format_size, (each.nbytes, each.delta_bytes))
            rows.append([name, each.digest[:_DIGEST_SHOWN], _time(each.published_at), str(each.number), *sizes])
        if not manifests:
            rows.append([name, "-", "unfinished", "-", "-", "-"])
    print_table(rows, text_columns=3)


@app.command()
def rm(name: NameArgument, address: AddressOption = None, as_json: JsonOption = False) -> None:
    """Remove every version of a name, unless it has a publisher.

    \b
    Example:
      tensorway weights rm policy
    """
    catalog.remove(name, address)
    print_json({"removed": name}) if as_json else print(f"removed {name}")


def _report(name: str, version: weights.Version, outcome: str, as_json: bool) -> None:
    if as_json:
        print_json({"name": name, **dataclasses.asdict(version)})
    else:
        print(
            f"{name} version {version.number} ({version.digest[:_DIGEST_SHOWN]}):", format_size(version.nbytes), outcome
        )


def _fields(version: weights.Version) -> dict[str, object]:
    return {name: value for name, value in dataclasses.asdict(version).items() if name != "fetched_bytes"}


def _time(seconds: float) -> str:
    return datetime.datetime.fromtimestamp(seconds).astimezone().isoformat(timespec="seconds")


@contextlib.contextmanager
def _progress(label: str) -> Iterator[Callable[[int, int], object]]:
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress

    columns = (*Progress.get_default_columns(), DownloadColumn(binary_units=True))
    with Progress(*columns, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task(label, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
