"""Tells whether a value is a secret, from its name and its spelling.

"Token" and "key" are everyday words in this field, so a name alone condemns a value only where it is plainly a
credential's. Under a doubtful name, a value stays if it is a number or is made of words.
"""

import enum
import functools
import re

from tensorway.runs.metrics import direction

_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SECRET = re.compile(
    r"passw(or)?d|pswd|passphrase|secret(?!ar)|credential|authorization|cookie|webhook|connectionstring|kubeconfigdata"
    r"|(api|access|priv|private|account|license)key|(auth|access|api)token(?!s|iz)|sshpass"
)
_DOUBTFUL = re.compile(r"token|key|o?auth|pass|pwd?|pat|creds?|jwt|sig|signature|dsn|sas|psk|salt|bearer")
# A variable's name may run its words together: HFTOKEN, DBPASS.
_RUN_TOGETHER = re.compile(r"(?!bypass|compass|monkey|hotkey)(.+?)(token|key|pass|pwd?)")
# The word before a doubtful one often settles what it is: hub_token and db_pass, or pad_token and sort_key.
_OF_A_SECRET = re.compile(
    r"hf|hub|face|git|github|gitlab|gh|wandb|openai|anthropic|aws|gcp|azure|slack|vault|npm|pypi|ngc|comet|neptune"
    r"|ssh|tls|ssl|gpg|pgp|rsa|aes|hmac|jwt|signing|encryption|master|refresh|bearer|client|app|deploy|ci"
    r"|db|database|pg|postgres|mysql|redis|mongo|smtp|ftp|proxy|registry|docker|admin|login|tensorway"
)
_OF_A_SETTING = re.compile(
    r"pad|padding|eos|bos|eot|eod|eom|unk|sep|cls|mask|special|start|end|stop|prefix|suffix|middle|first|last|next"
    r"|per|max|min|num|top|new|image|audio|video|vision|text|label|input|output|target|prompt|response|answer|chat"
    r"|metric|monitor|loss|reward|sort|group|primary|foreign|join|index|state|dict|data|dataset|json"
    r"|column|field|feature|sample|query|attention|attn|forward|backward|second"
    r"|class|pool|pooling|instance|placeholder|system|assistant|tool|blank|compiler?|fusion|opt|optimization|single"
)
# These keys look random, and are no secrets.
_OF_A_HASH = re.compile(r"cache|hash|dedupe?|idempotency|object|partition|routing|p?rng|pub|public")
# A name that ends so tells about a secret, and need not hold one.
_ABOUT = re.compile(r"file|path|dir|name|length|len|size|count|type|enabled|timeout|ttl|helper|provider|ratio")
_MEASURE = re.compile(r"(?i)(rate|score|recall|precision|f1|auc|acc|found|leaked|checked|passed)\W*\Z")
# InfiniBand's partition key and the compiler's passes are settings that explain a result.
_NOT_SECRET = re.compile(r"PWD|OLDPWD|SSH_AUTH_SOCK|\w+_IB_PKEY|-*xla_.*")
_NUMBER = re.compile(r"[-+]?(\d{1,7}0*|\d*\.\d+)(e[-+]?\d\d?)?([mun]?s|%)?|true|false|yes|no|null|none", re.IGNORECASE)
_TOKENIZER_MARK = re.compile(r"<[^<>]{1,32}>|\[[A-Z_/\d]{1,24}\]|[\W_]{1,4}")

# Generated keys have 16 characters or more, or come in groups of one length, or mix cases and digits as no word does.
_SAYABLE = r"(?![a-z]*[b-df-hj-np-tv-xz]{4})(?:(?<=[AEIOU])|(?=[a-z]*[aeiouy]))[a-z]"
_WORD = re.compile(
    "|".join(
        [
            r"\d{1,14}|\w{1,3}|[^\x00-\x7f]{1,15}",
            r"(?=.{1,15}\Z)\d{0,4}(?:[A-Z]?[a-z]+|[A-Z]+)\d{0,6}",  # Llama3, 70B
            r"(?=.{1,15}\Z)(?:[a-z]+\d{1,4}[a-z]+|(?:[a-z]{1,2}\d{1,2})+|[A-Z]\d+[A-Z]|\d+x\d+B)",  # gsm8k, tp8pp2
            rf"[a-zA-Z]{_SAYABLE}{{2,12}}\d?(?:[A-Z]{_SAYABLE}{{2,12}}){{1,5}}(?:LM)?",  # LlamaForCausalLM
        ]
    )
)
_GENERATED = re.compile(
    r"[b-df-hj-np-tv-xz]{7}|[!#$%&*+=?^~]|(?=\d{0,11}[a-f])[\da-f]{12}|(?:[\da-f]{4}-){4}"
    r"|\A(?:[^\W_]{4}(?:[- ][^\W_]{4}){3,}|[^\W_]{5}(?:[- ][^\W_]{5}){3,})\Z",
    re.IGNORECASE,
)
_SPOKEN = re.compile(rf"(?<![a-z]){_SAYABLE}{{3}}|[A-Z]{{3}}_|\A[^a-zA-Z]*\Z|\A[a-z\d_./]*\Z")
MIN_KEY_CHARACTERS = 12


class Name(enum.IntEnum):
    """What a name says of its value."""

    HARMLESS = enum.auto()
    UNLIKELY = enum.auto()
    """Only a long random string goes, as a cloud's PRIMARY_KEY is."""
    DOUBTFUL = enum.auto()
    """Words stay."""
    KEY_VARIABLE = enum.auto()
    """A name or a path of several words stays."""
    LIKELY = enum.auto()
    """Only a number or a tokenizer's mark stays."""
    SECRET = enum.auto()


@functools.lru_cache(maxsize=4096)
def classify(name: str, environment: bool) -> Name:
    words = [word.lower() for word in _WORDS.findall(name)]
    if _NOT_SECRET.fullmatch(name) or not words:
        return Name.HARMLESS
    if name.isupper() and (parts := _RUN_TOGETHER.fullmatch(words[-1])):
        words[-1:] = parts.groups()
    last = words[-1]
    is_about = _ABOUT.fullmatch(last) or words[0] in ("num", "n")
    if _SECRET.search("".join(words)):
        return Name.DOUBTFUL if is_about else Name.SECRET
    found = [at for at, word in enumerate(words) if _DOUBTFUL.fullmatch(word)]
    before = [words[at - 1] if at else "" for at in found]
    is_last = len(words) - 1 in found
    if any(map(_OF_A_SECRET.fullmatch, before)) and not is_about:
        return Name.SECRET if is_last else Name.LIKELY if environment else Name.DOUBTFUL
    if found and all(map(_OF_A_HASH.fullmatch, before)):
        return Name.HARMLESS
    if found and all(map(_OF_A_SETTING.fullmatch, before)):
        return Name.UNLIKELY
    if last in ("pass", "pwd", "pw", "psk"):
        return Name.SECRET if environment or last != "pass" else Name.LIKELY
    if last == "key":
        return Name.KEY_VARIABLE if environment else Name.DOUBTFUL
    if is_last:
        return Name.LIKELY if environment or last == "token" else Name.DOUBTFUL
    if environment or name.isupper():
        return Name.DOUBTFUL if found or last in ("tokens", "keys") else Name.HARMLESS
    return Name.UNLIKELY if last in ("tokens", "keys") else Name.HARMLESS


@functools.lru_cache(maxsize=4096)
def names_a_credential(metric: str) -> bool:
    """As db_password does, where password_hash_ms and secret_recall are measurements."""
    is_named_so = classify(metric.rpartition("/")[2], False) is Name.SECRET
    return is_named_so and not (direction(metric) or _MEASURE.search(metric))


def is_secret(value: object, kind: Name) -> bool:
    if kind is Name.SECRET:
        return True
    if kind is Name.HARMLESS or not isinstance(value, str):
        return False
    if _NUMBER.fullmatch(value) or _TOKENIZER_MARK.fullmatch(value):
        return False
    if kind is Name.UNLIKELY and not re.match(r"[\w+/=.-]{16}", value):
        return False
    is_several_words = re.search("[a-z][_/][a-zA-Z]", value)
    return kind is Name.LIKELY or not is_words(value) or (kind is Name.KEY_VARIABLE and not is_several_words)


def is_words(value: str) -> bool:
    """As eval/top1_accuracy and /etc/ssl/server.pem are."""
    if len(value) >= MIN_KEY_CHARACTERS and not _SPOKEN.search(value):
        return False
    return not _GENERATED.search(value) and all(map(_WORD.fullmatch, re.findall(r"[^\W_]+", value)))
