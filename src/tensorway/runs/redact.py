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
    r"passw(or)?d|pswd|passphrase|secret|credential|authorization|cookie|webhook|connectionstring|kubeconfigdata"
    r"|(api|access|priv|private|account|license)key|(auth|access|api)token|sshpass"
)
# These also name harmless things in a framework's configuration: eos_token_id, num_key_value_heads.
_OFTEN = re.compile(r"token|key|o?auth|pass|pwd?|pat|creds?|jwt|sig|signature|dsn|sas|psk|salt|bearer")
# A variable's name may run its words together: HFTOKEN, DBPASS.
_OFTEN_IN_A_VARIABLE = re.compile(rf"{_OFTEN.pattern}|(?!bypass|compass).*(token|key|pass|pwd?)")
# InfiniBand's partition key and the compiler's passes are settings that explain a result.
_NOT_SECRET = re.compile(r"PWD|OLDPWD|SSH_AUTH_SOCK|\w+_IB_PKEY|-*xla_.*")
_HARMLESS_VALUE = re.compile(r"[-+\d.e]{0,24}([mun]?s|%)?|true|false|null|none|<[\w/|]{1,24}>", re.IGNORECASE)
_MIN_SECRET_CHARACTERS = 12

_SHAPES = re.compile(
    r"-----BEGIN [A-Z ]{0,30}PRIVATE KEY(?: BLOCK)?-----(?s:.*?)(?:-----END [A-Z ]{0,40}-----|\Z)"
    r"|(?<![\w-])(?:(?:hf|gh[opsur]|github_pat|npm|gsk|wandb_v1|[sr]k_live|dckr_pat)_\w{20,}|A[KS]IA[A-Z\d]{16}"
    r"|(?:sk|glpat|xox[a-z]|pypi|nvapi|GOCSPX)-[\w-]{20,}"
    r"|AIza[\w-]{30,}|ya29\.[\w.-]{20,}|eyJ[\w-]{8,}+\.[\w-]{8,}+\.[\w-]*"
    # A PEM file and a Google service account's key, in base64.
    r"|(?:LS0tLS1CRUdJT|ewogICJ0eXBlIjogInNlcnZpY2VfYWNjb3Vu)[\w+/=]+)"
    r"|(?<=[Bb]earer )[\w.~+/=-]{8,}|(?<=hooks\.slack\.com/)[\w/]+|(?<=/api/webhooks/)[\w/-]+"
)
# Each matches what stays, as its one group, and then the secret.
_LOGINS = re.compile(
    "|".join(
        [
            # A password may hold an unescaped @ or /, so it runs to the last @.
            r"""(://[^\s/:@"']{0,256}+:)(?!\d{1,5}[/,])[^\s"']{1,1024}(?=@(?!sha256:))""",
            # The user may be a mail address.
            r"""(://[\w.+-]{1,256}+@[\w.-]{1,256}+:)[^\s/,"']{1,1024}(?=@)""",
            # A user with no password is often a token.
            r"""(://)[^\s/:@"']{1,1024}+(?=@(?!sha256:))""",
            r"""(?i:(%3A%2F%2F[\w.-]{1,256}+%3A)[^\s&"']{1,1024}(?=%40))""",
            # With no scheme, as for a proxy, Go's MySQL driver and Oracle's.
            r"""(?<![\w.@/-])([\w.-]{1,256}+:)[^\s/"']{1,256}(?=@(?!sha256:)(?:[\w.-]{1,256}+:\d|tcp\())""",
            r"""(:thin:\w{1,128}+/)[^\s@"']{1,256}+(?=@)""",
            # On command lines.
            r"""(\bcurl\b[^\n|;]{0,512}? (?:-u|--user) ?["']?[^\s:]{1,256}+:)[^\s"']+""",
            r"""(\b(?:login|sshpass|mysql)\b[^\n|;]{0,512}? -p ?["']?|\bwandb login )[^\s"'-][^\s"']*""",
        ]
    )
)
_NAMED = re.compile(
    r"(?<![\w.-])(?:"
    # Kubernetes' YAML, a flag, a Dockerfile, a table's row, and last an assignment.
    r"""name:[ \t]++["']?([\w.-]{1,128}+)["']?\s++value:[ \t]*+|(--[\w-]{1,128}+)[ \t]++(?![-=:])"""
    r"""|(?:ENV|setenv) ([\w.-]{1,128}+) ++|(?<![^\n])([\w.-]{1,128}+)\t++(?![=:])"""
    r"""|([\w.-]{1,128}+)\\{0,7}["']?[ \t]*+[=:][ \t]*+)"""
)
_QUOTED = r"""(?>(?P<quote>\\{0,7}["'])(?P<quoted>(?s:\\.|.)*?)(?:(?P=quote)|\Z))(?![\w"'])"""
# A shell joins what touches a closing quote to the value, as in 'it'"'"'s'.
_JOINED = r"""(?=["'])(?:"[^"\n]*+"|'[^'\n]*+'|\S)++"""
_SCHEME = r"(?i:(?:basic|bearer|token|apikey) )?"
_VALUE = re.compile(rf"{_QUOTED}|{_JOINED}|\{{[^}}\n]{{0,256}}\}}|{_SCHEME}\S*?(?=[,;]?\s|\Z|[&;,|][\w.-]{{1,128}}=)")
# What may stand before a variable on its line: a rank, an indent, a list's dash, a shell's or a Dockerfile's keyword.
_MARGIN = r"(?:\[?(?:rank)?\d{1,6}\]?:)?[ \t]{0,32}(?:- )?(?:export |declare -x |ENV |setenv )?"
_STARTS_LINE = re.compile(rf"(?<![^\n]){_MARGIN}\Z")
# As `env` prints it: unquoted, perhaps with spaces and on several lines, up to the next variable.
_VARIABLE = re.compile(
    rf"{_QUOTED}|{_SCHEME}(?s:.*?)"
    rf"(?=\r?\n(?:{_MARGIN}[A-Za-z_][\w.-]{{0,128}}(?:=(?![=\s])| = |:\s|\t)|ENV |setenv )"
    r"|(?:[,;|] ?| )[A-Z_][A-Z\d_]{0,128}=|\r?\n?\Z)"
)
# In a quoted argument, as in --env 'NAME=a b'.
_UP_TO = {quote: re.compile(rf"{_QUOTED}|[^{quote}]*") for quote in "\"'"}
# `env -0` and /proc/PID/environ, as they are stored.
_NUL = "\\u0000"


def redact(text: str, *, environment: bool = False) -> str:
    """Reads JSON, a dict's repr, or text with NAME=VALUE in it. Text with no secret comes back as it was.

    In an `environment` a doubtful name counts as a secret; elsewhere only if its value is not a number.
    """
    if text.isalnum() and not _SHAPES.search(text):  # A commit, in each row of an import.
        return text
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
    if _NOT_SECRET.fullmatch(name) or not words:
        return False
    if _ALWAYS.search("".join(words)):
        return True
    if not environment and not name.isupper():
        return None if _OFTEN.fullmatch(words[-1]) else False
    if environment and (_OFTEN_IN_A_VARIABLE.fullmatch(words[-1]) or any(map(_OFTEN.fullmatch, words))):
        return True
    is_doubtful = any(word in ("tokens", "keys") or _OFTEN_IN_A_VARIABLE.fullmatch(word) for word in words)
    return None if is_doubtful else False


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
        if _NUL in text:
            return _NUL.join(map(self.text, text.split(_NUL)))
        text = _SHAPES.sub(MARK, text)
        text = _LOGINS.sub(lambda match: match[match.lastindex or 0] + MARK, text)
        return self._assignments(text)

    def _hides(self, name: object, value: object) -> bool:
        name, value = (each.decode("latin-1") if isinstance(each, bytes) else each for each in (name, value))
        verdict = isinstance(name, str) and _is_secret_name(name, self.environment)
        if verdict is None:
            verdict = isinstance(value, str) and not _HARMLESS_VALUE.fullmatch(value)
        if not verdict or value is None or isinstance(value, bool) or value == "":
            return False
        if isinstance(value, str) and len(value) >= _MIN_SECRET_CHARACTERS and not value.startswith("/"):
            self.secrets.add(value)
        return True

    def _named(self, name: object, value: Any) -> Any:
        return MARK if self._hides(name, value) else self._walk(value)

    def _walk(self, value: Any) -> Any:
        if isinstance(value, dict):
            # Kubernetes and the clouds write a variable as {"name": ..., "value": ...}, in several spellings.
            keys = {str(key).lower(): key for key in value}
            label, held = keys.get("name", keys.get("key")), keys.get("value")
            meanings = {label: None, held: value[label]} if label and held else {}
            return {key: self._named(meanings.get(key, key), each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            # A (name, value) pair, or a flag and its value in a command line.
            names = [
                name if isinstance(name, str) and "=" not in name and (len(value) == 2 or name[:2] == "--") else None
                for name in (None, *value)
            ]
            return type(value)(map(self._named, names, value))
        if isinstance(value, bytes):
            return self.text(value.decode("latin-1").replace("\0", _NUL)).replace(_NUL, "\0").encode("latin-1")
        return self.text(value) if isinstance(value, str) else value

    def _assignments(self, text: str) -> str:
        pieces, done, position = [], 0, 0
        while named := _NAMED.search(text, position):
            name, position = named[named.lastindex or 0], named.end()
            if (is_secret := _is_secret_name(name, self.environment)) is False:
                continue
            value = self._extent(text, named).match(text, position)
            assert value
            group = "quoted" if value["quote"] else 0
            # In a sentence, such as "the first pass: slower", a doubtful word does not name a short value.
            in_sentence = ":" in named[0] and re.fullmatch("[a-z] ", text[max(named.start() - 2, 0) : named.start()])
            if is_secret is None and in_sentence and len(value[group]) < _MIN_SECRET_CHARACTERS:
                continue
            if self._hides(name, value[group]):
                pieces += [text[done : value.start(group)], MARK]
                done = value.end(group)
            position = value.end()
        return "".join([*pieces, text[done:]])

    def _extent(self, text: str, named: re.Match[str]) -> re.Pattern[str]:
        """The pattern that finds where this name's value ends."""
        start = named.start()
        if not self.environment or named[0].startswith("--"):
            return _VALUE
        if _STARTS_LINE.search(text, max(start - 64, 0), start):
            return _VARIABLE
        before = text[start - 1]
        return _UP_TO[before] if before in _UP_TO and before not in named[0] else _VALUE


def _parse(text: str) -> tuple[Any, Callable[[Any], str]] | None:
    """The structure that the text spells, and a function that spells it the same way again."""
    body = text.strip()
    if wrapped := re.fullmatch(r"(?s)(?:\w{1,32}\(){1,3}(.*[]}])\){1,3}", body):  # environ(...), OrderedDict(...)
        body = wrapped[1]
    if not body.startswith(("{", "[", "(", '"', "'", "b'", 'b"')):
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
