"""Takes secrets out of text before it is stored: by the name that a value has, and by the shape of well-known ones."""

import ast
import functools
import json
import re
import warnings
from collections.abc import Callable
from typing import Any

MARK = "[redacted]"

_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_ALWAYS = re.compile(
    r"passw(or)?d|passphrase|secret|credential|authorization|cookie|webhook|connectionstring"
    r"|(api|access|private|account|license)key|(auth|access|api)token|sshpass"
)
# These also name harmless things in a framework's configuration: eos_token_id, num_key_value_heads.
_OFTEN = frozenset(["token", "key", "auth", "pass", "pw", "pwd", "pat", "creds", "jwt", "sig", "signature", "dsn"])
_NOT_SECRET = frozenset(["PWD", "OLDPWD", "SSH_AUTH_SOCK"])
_HARMLESS_VALUE = re.compile(r"[-+\d.e]{0,24}|true|false|null|none", re.IGNORECASE)

_SHAPES = re.compile(
    r"-----BEGIN [A-Z ]{0,30}PRIVATE KEY(?: BLOCK)?-----(?s:.*?)(?:-----END [A-Z ]{0,40}-----|\Z)"
    r"|(?<![\w-])(?:(?:hf|gh[opsur]|github_pat|npm)_\w{20,}|(?:sk|glpat|xox[a-z]|pypi)-[\w-]{20,}|A[KS]IA[A-Z\d]{16}"
    r"|AIza[\w-]{30,}|ya29\.[\w.-]{20,}|eyJ[\w-]{8,}+\.[\w-]{8,}+\.[\w-]*)"
    r"|(?<=[Bb]earer )[\w.~+/=-]{8,}|(?<=hooks\.slack\.com/)[\w/]+"
)
# A password may hold an unescaped @ or /, so it runs to the last @. A user with no password is often a token.
_URL_LOGIN = re.compile(r"""(?<=://)(?:([^\s/:@"']{0,256}+:)(?!\d{1,5}/)[^\s"']{1,1024}|[^\s/:@"']{1,1024}+)(?=@)""")
_NAMED = re.compile(r"""(?<![\w.-])(?:(--[\w-]{1,128}+)[ \t]++(?![-=:])|([\w.-]{1,128}+)\\?["']?[ \t]*+[=:][ \t]*+)""")
_QUOTED = r"""(?P<quote>\\?["'])(?P<quoted>(?s:\\.|.)*?)(?:(?P=quote)|\Z)"""
_VALUE = re.compile(_QUOTED + r"|(?:(?:Basic|Bearer) )?\S*?(?=[,;]?\s|\Z|[&;,][\w.-]{1,128}=)")
# As `env` prints it: unquoted, perhaps with spaces and on several lines, up to the next variable.
_VARIABLE = re.compile(
    _QUOTED
    + r"|(?s:.*?)"
    + r"(?=\r?\n(?:export |declare -x )?[A-Za-z_][\w.-]{0,128}=(?![=\s])|(?:[,;] ?| )[A-Z_][A-Z\d_]{0,128}=|\r?\n?\Z)"
)


def redact(text: str, *, environment: bool = False) -> str:
    """Reads JSON, a dict's repr, or text with NAME=VALUE in it. Text with no secret comes back as it was.

    In an `environment` a doubtful name counts as a secret; elsewhere only if its value is not a number.
    """
    redactor = _Redactor(environment)
    text = redactor.text(text)
    # The same secret often stands again under a harmless name, as in a command line.
    for secret in sorted(redactor.secrets, key=len, reverse=True)[:100]:
        text = text.replace(secret, MARK)
    return text


@functools.lru_cache(maxsize=4096)
def _is_secret_name(name: str, environment: bool) -> bool | None:
    """None means that it depends on the value."""
    words = [word.lower() for word in _WORDS.findall(name)]
    if name in _NOT_SECRET or not words:
        return False
    if _ALWAYS.search("".join(words)):
        return True
    if environment:
        if _OFTEN.intersection(words) or words[-1].endswith(("token", "key", "pwd")):
            return True
        return None if {"tokens", "keys"}.intersection(words) else False
    return None if words[-1] in _OFTEN else False


class _Redactor:
    def __init__(self, environment: bool) -> None:
        self.environment = environment
        self.secrets: set[str] = set()

    def text(self, text: str) -> str:
        if parsed := _parse(text):
            value, write = parsed
            try:
                redacted = self._walk(value)
                return text if redacted == value else write(redacted)
            except RecursionError:
                pass
        text = _SHAPES.sub(MARK, text)
        if "://" in text:
            text = _URL_LOGIN.sub(lambda match: (match[1] or "") + MARK, text)
        return self._assignments(text)

    def _hides(self, name: object, value: object) -> bool:
        verdict = isinstance(name, str) and _is_secret_name(name, self.environment)
        if verdict is None:
            verdict = isinstance(value, str) and not _HARMLESS_VALUE.fullmatch(value)
        if not verdict or value is None or isinstance(value, bool) or value == "":
            return False
        if isinstance(value, str) and len(value) >= 12 and not value.startswith("/"):
            self.secrets.add(value)
        return True

    def _walk(self, value: Any) -> Any:
        if isinstance(value, dict):
            # Kubernetes writes a variable as {"name": ..., "value": ...}.
            return {
                key: MARK if self._hides(value.get("name") if key == "value" else key, each) else self._walk(each)
                for key, each in value.items()
            }
        if isinstance(value, list | tuple):
            # A (name, value) pair, or a flag and its value in a command line.
            names = [
                name if isinstance(name, str) and "=" not in name and (len(value) == 2 or name[:2] == "--") else None
                for name in (None, *value)
            ]
            pairs = zip(names, value, strict=False)
            return type(value)(MARK if self._hides(name, each) else self._walk(each) for name, each in pairs)
        return self.text(value) if isinstance(value, str) else value

    def _assignments(self, text: str) -> str:
        pieces, done, position = [], 0, 0
        while named := _NAMED.search(text, position):
            name, position = named[1] or named[2], named.end()
            if _is_secret_name(name, self.environment) is False:
                continue
            starts_line = text[max(named.start() - 1, 0) : named.start()] in ("", "\n")
            whole = self.environment and starts_line and named[0].endswith("=")
            value = (_VARIABLE if whole else _VALUE).match(text, position)
            assert value
            group = "quoted" if value["quote"] else 0
            if self._hides(name, value[group]):
                pieces += [text[done : value.start(group)], MARK]
                done = value.end(group)
            position = value.end()
        return "".join([*pieces, text[done:]])


def _parse(text: str) -> tuple[Any, Callable[[Any], str]] | None:
    """The structure that the text spells, and a function that spells it the same way again."""
    body = text.strip()
    if wrapped := re.fullmatch(r"(?s)(?:environ|dict_items)\((.*)\)", body):
        body = wrapped[1]
    if not body.startswith(("{", "[")):
        return None
    try:
        return json.loads(body), functools.partial(json.dumps, ensure_ascii=False)
    except (ValueError, RecursionError):
        pass
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(body), repr
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return None
