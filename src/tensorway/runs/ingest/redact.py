"""Takes secrets out of text before it is stored: by the name that a value has, and by the shape of well-known ones."""

import ast
import functools
import json
import re
import warnings
from collections.abc import Callable
from typing import Any

from tensorway.runs.secrets import MIN_KEY_CHARACTERS, Name, classify, is_secret, is_words

MARK = "[redacted]"

_NOTHING = ("", MARK, "true", "True", "false", "False", "null", "None")
# How many times over a text may be read, so that values within values cannot take quadratic time.
_MAX_REREAD = 8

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
            # A user with no password is often a token. Azure's storage has a container's name there.
            r"""(?<!abfs)(?<!abfss)(?<!wasb)(?<!wasbs)(://)[^\s/:@"']{1,1024}+(?=@(?!sha256:))""",
            r"""(?i:(%3A%2F%2F[\w.-]{1,256}+%3A)[^\s&"']{1,1024}(?=%40))""",
            # With no scheme, as for a proxy, Go's MySQL driver and Oracle's.
            r"""(?<![\w.@/-])([\w.-]{1,256}+:)[^\s/"']{1,256}(?=@(?!sha256:)(?:[\w.-]{1,256}+:\d|tcp\())""",
            r"""(:thin:\w{1,128}+/)[^\s@"']{1,256}+(?=@)""",
            # On command lines.
            r"""(\bcurl\b[^\n|;]{0,512}? (?:-u|--user) ?["']?[^\s:]{1,256}+:)[^\s"']+""",
            r"""(\b(?:login|sshpass|mysql)\b[^\n|;]{0,512}? -p ?["']?)[^\s"'-][^\s"']*""",
            r"""(\bwandb login (?:(?:--host |(?=--))\S{1,256}+ ){0,8}+)[^\s"'&|;-][^\s"']*""",
        ]
    )
)
_NAMED = re.compile(
    r"(?<![\w.-])(?:"
    # Kubernetes' YAML, a flag, a Dockerfile, a table's row, and last an assignment.
    r"""name:[ \t]++["']?([\w.-]{1,128}+)["']?\s++value:[ \t]*+"""
    r"""|(--[\w-]{1,128}+)(?:[ \t]++(?:\\\r?\n[ \t]*+)?+(?![-=:])|["']?\r?\n *+- (?!["']?--))"""
    r"""|(?:ENV|setenv) ([\w.-]{1,128}+) ++|(?<![^\n])([\w.-]{1,128}+)\t++(?![=:])"""
    r"""|([\w.-]{1,128}+)\\{0,7}(?:["']\]?)?[ \t]*+[=:][ \t]*+)"""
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
_FIGURE = re.compile(r"[\d.]+[,;]?\s")
# In a quoted argument, as in --env 'NAME=a b'.
_UP_TO = {quote: re.compile(rf"{_QUOTED}|[^{quote}]*") for quote in "\"'"}
# `env -0` and /proc/PID/environ, as they are stored.
_NUL = "\\u0000"


def redact(text: str, *, environment: bool = False) -> tuple[str, list[str]]:
    """Reads JSON, a dict's repr, or text with NAME=VALUE in it. Returns the text, and the names of what it lost.

    Text with no secret comes back as it was. In an `environment`, more names are likely to be a secret's.
    """
    if text.isalnum() and not _SHAPES.search(text):  # A commit, in each row of an import.
        return text, []
    redactor = _Redactor(environment)
    text = redactor.text(text)
    # The same secret often stands again under a harmless name, as in a command line. A word may also be a name.
    for secret in sorted(redactor.secrets, key=len, reverse=True)[:100]:
        pattern = re.escape(secret)
        text = re.sub(rf"""(?<![\w/]){pattern}(?!\w|\\*["']? ?[:=])""" if is_words(secret) else pattern, MARK, text)
    return text, list(redactor.found)


def redact_name(name: str) -> tuple[str, list[str]]:
    """For a metric, whose name may hold a test's parameters, and names no value."""
    redactor = _Redactor(environment=False)
    # Such as hf_generate_tokens_per_second, which has the shape of a token.
    is_plain = all(is_words(shape) for shape in _SHAPES.findall(name)) and not _LOGINS.search(name)
    return name if is_plain else redactor.known(name), list(redactor.found)


class _Redactor:
    def __init__(self, environment: bool) -> None:
        self.environment = environment
        self.secrets: set[str] = set()
        self.found: dict[str, None] = {}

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
        return self._assignments(self.known(text))

    def known(self, text: str) -> str:
        text, shapes = _SHAPES.subn(MARK, text)
        without_logins = _LOGINS.sub(lambda match: match[match.lastindex or 0] + MARK, text)
        if shapes:
            self.found["a well-known kind of key or token"] = None
        if without_logins != text:
            self.found["a login"] = None
        return without_logins

    def _hides(self, name: object, value: object, at_least: Name = Name.HARMLESS) -> bool:
        name, value = _as_text(name), _as_text(value)
        kind = max(self._kind(name), at_least)
        if str(name).upper().endswith("_CREDENTIALS") and str(value).startswith("/"):  # Google's names a file.
            kind = Name.DOUBTFUL
        if value is None or isinstance(value, bool) or value in _NOTHING or not is_secret(value, kind):
            return False
        is_long = isinstance(value, str) and len(value) >= MIN_KEY_CHARACTERS and not value.startswith("/")
        if is_long and (kind is Name.SECRET or not is_words(str(value))):
            self.secrets |= {str(value), *re.findall(rf"\A(\S{{{MIN_KEY_CHARACTERS},}}+) ++#", str(value))}
        self.found[_SHAPES.sub(MARK, str(name or "a listed key or token"))[:128]] = None
        return True

    def _kind(self, name: object) -> Name:
        return classify(text, self.environment) if isinstance(text := _as_text(name), str) else Name.HARMLESS

    def _named(self, name: object, value: Any, at_least: Name) -> Any:
        if self._hides(name, value, at_least):
            return MARK
        # A list or a dict under a name such as `tokens` may hold them under any names.
        return self._walk(value, min(max(self._kind(name), at_least), Name.UNLIKELY))

    def _walk(self, value: Any, at_least: Name = Name.HARMLESS) -> Any:
        if isinstance(value, dict):
            # Kubernetes and the clouds write a variable as {"name": ..., "value": ...}, in several spellings.
            keys = {str(key).lower(): key for key in value}
            label, held = keys.get("name", keys.get("key")), keys.get("value")
            meanings = {label: None, held: value[label]} if label and held else {}
            return {key: self._named(meanings.get(key, key), each, at_least) for key, each in value.items()}
        if isinstance(value, list | tuple):
            # A (name, value) pair, or a flag and its value in a command line.
            names = [
                name if isinstance(name, str) and "=" not in name and (len(value) == 2 or name[:2] == "--") else None
                for name in (None, *value)
            ]
            return type(value)(self._named(name, each, at_least) for name, each in zip(names, value, strict=False))
        if isinstance(value, bytes):
            return self.text(value.decode("latin-1").replace("\0", _NUL)).replace(_NUL, "\0").encode("latin-1")
        return self.text(value) if isinstance(value, str) else value

    def _assignments(self, text: str) -> str:
        pieces, done, position, kept = [], 0, 0, 0
        while named := _NAMED.search(text, position):
            name, position = named[named.lastindex or 0], named.end()
            if (kind := self._kind(name)) is Name.HARMLESS:
                continue
            value = self._extent(text, named, kind).match(text, position)
            assert value
            group = "quoted" if value["quote"] else 0
            # In a sentence, such as "the first pass: slower", a doubtful word does not name a short value.
            in_sentence = ":" in named[0] and re.fullmatch("[a-z] ", text[max(named.start() - 2, 0) : named.start()])
            if kind is not Name.SECRET and in_sentence and len(value[group]) < MIN_KEY_CHARACTERS:
                continue
            if self._hides(name, value[group]):
                pieces += [text[done : value.start(group)], MARK]
                done = value.end(group)
            elif value[group] not in _NOTHING:
                # What stays may name a secret of its own, and the search goes on inside it.
                kept += len(value[0])
                if kept < _MAX_REREAD * len(text):
                    continue
            position = value.end()
        return "".join([*pieces, text[done:]])

    def _extent(self, text: str, named: re.Match[str], kind: Name) -> re.Pattern[str]:
        """The pattern that finds where this name's value ends."""
        start, margin = named.start(), _STARTS_LINE.search(text, max(named.start() - 64, 0), named.start())
        if named[0].startswith("--"):
            return _VALUE
        is_yaml = margin and named[0].rstrip().endswith(":") and kind >= Name.LIKELY
        is_setting = kind < Name.SECRET and _FIGURE.match(text, named.end())  # as in "token: 4096, loss: 2.3"
        if (
            margin
            and is_yaml
            and not is_setting
            and (not self.environment or text.startswith(("\r", "\n"), named.end()))
        ):
            return _yaml_value(len(margin[0]))
        if not self.environment:
            return _VALUE
        if margin:
            return _VARIABLE
        before = text[start - 1]
        return _UP_TO[before] if before in _UP_TO and before not in named[0] else _VALUE


@functools.cache
def _yaml_value(indent: int) -> re.Pattern[str]:
    """The rest of a key's line, and the lines that belong under it, less a last comment."""
    return re.compile(rf"{_QUOTED}|(?:[^\r\n]*+[\r\n]++(?= {{{indent}}}(?: |- )))*+(?:[ \t]*+[^\s#]\S*+)*+")


def _as_text(value: object) -> object:
    return value.decode("latin-1") if isinstance(value, bytes) else value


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
