"""Scoped tokens: `tensorway-scoped.CLAIM.SIGNATURE`.

The claim says what the token opens, and the signature is its HMAC under the main token. A client sends the claim and
proves the whole token, which a node can work out from the two. So nodes keep no list.
"""

import base64
import hmac
from typing import Self

import msgspec

from tensorway.errors import AuthenticationError

_PREFIX = "tensorway-scoped."
_MAX_NAMED = 8


class Scope(msgspec.Struct, frozen=True, array_like=True):
    namespaces: tuple[str, ...]
    read_only: bool

    @classmethod
    def of_claim(cls, claim: str) -> Self:
        try:
            return msgspec.json.decode(base64.urlsafe_b64decode(claim + "=="), type=cls)
        except (ValueError, msgspec.DecodeError, RecursionError):
            raise AuthenticationError("The scoped token is damaged. Copy it again, whole.") from None

    @property
    def claim(self) -> str:
        return base64.urlsafe_b64encode(msgspec.json.encode(self)).decode().rstrip("=")

    def __str__(self) -> str:
        more = f" and {len(self.namespaces) - _MAX_NAMED} more" * (len(self.namespaces) > _MAX_NAMED)
        names = ", ".join(map(repr, self.namespaces[:_MAX_NAMED]))
        return f"the namespace{'s' * (len(self.namespaces) > 1)} {names}{more}{', read-only' * self.read_only}"

    def refusal(self, wanted: str) -> AuthenticationError:
        return AuthenticationError(
            f"This token's scope is {self}, so it does not allow {wanted}. Ask whoever runs the nodes for another."
        )


def derive(main_token: str, claim: str) -> str:
    """Without a claim, it is the main token itself."""
    signature = hmac.digest(main_token.encode("utf-8", "surrogateescape"), (_PREFIX + claim).encode(), "sha256")
    return f"{_PREFIX}{claim}.{signature.hex()}" if claim else main_token


def claim_of(token: str) -> str:
    """Empty for a main token."""
    return token.removeprefix(_PREFIX).partition(".")[0] if token.startswith(_PREFIX) else ""


def scope_of(token: str) -> Scope | None:
    return Scope.of_claim(claim) if (claim := claim_of(token)) else None
