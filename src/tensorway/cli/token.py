from typing import Annotated

import typer

from tensorway.cache.client.cache import encode_namespace
from tensorway.cli.common import JsonOption, print_json
from tensorway.errors import UsageError
from tensorway.net.scope import Scope, derive, scope_of
from tensorway.net.token import MAX_TOKEN_FILE_BYTES, find_token

app = typer.Typer(no_args_is_help=True, help="Make tokens that open only some namespaces.")


@app.command()
def create(
    namespaces: Annotated[list[str], typer.Argument(metavar="NAMESPACE", help="Write '' for the unnamed one.")],
    read_only: Annotated[bool, typer.Option("--read-only", help="It cannot put, delete, clear or lease.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Print a token for these namespaces, to use as TENSORWAY_TOKEN. It lasts as long as the main token.

    \b
    Example:
      tensorway token create search weights --read-only
    """
    for namespace in namespaces:
        encode_namespace(namespace)
    main_token, scope = find_token(), Scope(tuple(sorted(set(namespaces))), read_only)
    if own := scope_of(main_token):
        raise own.refusal("making tokens")
    token = derive(main_token, scope.claim)
    if len(token) >= MAX_TOKEN_FILE_BYTES - 8:  # A file may add a byte order mark and a line ending.
        raise UsageError(
            f"A token for these namespaces would have {len(token):,} characters, and the limit is about "
            f"{MAX_TOKEN_FILE_BYTES:,}. Name fewer, or shorter ones."
        )
    if as_json:
        print_json({"token": token, "namespaces": scope.namespaces, "read_only": read_only})
    else:
        print(token)
