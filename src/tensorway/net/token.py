"""The secret that a node and its clients share."""

import os
import stat
from pathlib import Path

from tensorway import settings
from tensorway.errors import AuthenticationError
from tensorway.net.scope import scope_of

MAX_TOKEN_FILE_BYTES = 4096


def token_file() -> Path:
    return settings.path_variable("TOKEN_FILE") or settings.config_dir() / "token"


def token_source() -> str:
    return "TENSORWAY_TOKEN" if settings.variable("TOKEN") else str(token_file())


def find_token() -> str:
    token = settings.variable("TOKEN")
    if token is None:
        return read_token(token_file())
    if not token.strip():
        raise AuthenticationError("TENSORWAY_TOKEN is blank. Set it to the node's token, or unset it.")
    return token.strip()


def ensure_token() -> str:
    """For a node: the token, which is made first if there is none."""
    import logging  # Slow to import, and only a node comes here.

    if not settings.variable("TOKEN"):
        path = token_file()
        try:
            if not path.exists() and create_token_file(path, os.urandom(32).hex()):
                logging.getLogger(__name__).info("Made a token in %s. Clients on other hosts need a copy.", path)
            elif not settings.variable("TOKEN_FILE") and is_exposed(path):
                path.chmod(0o600)
        except OSError as error:
            raise AuthenticationError(
                f"Cannot keep a token in {path}: {error.strerror}. "
                "Set TENSORWAY_TOKEN, or point TENSORWAY_TOKEN_FILE at a place that you can write to."
            ) from None
    return _main(find_token())


def accepted_tokens() -> list[str]:
    """For a node: its own token, and a second one while tokens are being changed."""
    second = (settings.variable("SECOND_TOKEN") or "").strip()
    if not second and (path := settings.path_variable("SECOND_TOKEN_FILE")):
        second = read_token(path, variable="TENSORWAY_SECOND_TOKEN")
    return [ensure_token(), *([_main(second)] if second else [])]


def _main(token: str) -> str:
    if scope := scope_of(token):
        raise scope.refusal("running a node")
    return token


def is_exposed(path: Path) -> bool:
    return bool(stat.S_IMODE(path.stat().st_mode) & 0o077)


def read_token(path: str | Path, *, variable: str = "TENSORWAY_TOKEN") -> str:
    remedy = f"Copy the node's token file there, or set {variable} or {variable}_FILE."
    try:
        with Path(path).open("rb") as file:
            raw = file.read(MAX_TOKEN_FILE_BYTES + 1)
    except OSError as error:
        raise AuthenticationError(f"Cannot read the token in {path}: {error.strerror}. {remedy}") from None
    if len(raw) > MAX_TOKEN_FILE_BYTES:
        raise AuthenticationError(f"{path} is over {MAX_TOKEN_FILE_BYTES} bytes, too long for a token. {remedy}")
    try:
        token = raw.decode("utf-8-sig").strip()
    except UnicodeDecodeError:
        raise AuthenticationError(f"The token file {path} is not UTF-8 text. Save it again as UTF-8.") from None
    if not token:
        raise AuthenticationError(f"The token file {path} is empty. {remedy}")
    return token


def create_token_file(path: Path, token: str) -> bool:
    """False if another process made it first, which is then left as it is."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.urandom(8).hex()}")
    try:
        with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(os.fsencode(token) + b"\n")
            file.flush()
            os.fsync(file.fileno())
        # Unlike a rename, a link fails if the name is taken, on NFS too.
        path.hardlink_to(draft)
    except FileExistsError:
        return False
    finally:
        draft.unlink(missing_ok=True)
    return True
