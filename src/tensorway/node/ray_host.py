"""One host's part in ray_nodes(): the actor that holds its node."""

import contextlib
import os

from tensorway import settings
from tensorway.cache.server.disk import MANIFEST_NAME
from tensorway.errors import AuthenticationError, MissingExtraError, NodeError, TensorwayError
from tensorway.net.token import create_token_file, find_token, token_file, token_source
from tensorway.node.child import ChildNode
from tensorway.node.options import NodeOptions

# A clean stop saves to the disk first.
STOP_SECONDS = 35.0


class Host:
    def __init__(self) -> None:
        self._node: ChildNode | None = None

    def start(self, options: NodeOptions, token: str) -> str | TensorwayError:
        """The node's address. An error is returned, so that Ray neither wraps nor logs it."""
        try:
            _share(token)
            if options.disk and not options.cluster:
                # The next list has other owners, so an adopted value could be one that another node has replaced.
                with contextlib.suppress(OSError):
                    (options.disk[0] / MANIFEST_NAME).unlink()
            self._node = ChildNode(options, stop_seconds=STOP_SECONDS)
        except MissingExtraError as error:
            return NodeError(str(error))  # The driver adds the host to the text, and this kind is not made from one.
        except TensorwayError as error:
            return error
        return self._node.address

    def stop(self) -> None:
        if self._node:
            self._node.close()


def _share(token: str) -> None:
    """Leaves the token where the node and this host's workers look for it, unless they have one."""
    path = token_file()
    if not settings.variable("TOKEN") and not os.path.lexists(path):
        try:
            create_token_file(path, token)
        except OSError as error:
            raise AuthenticationError(
                f"Cannot keep the token in {path}: {error.strerror}. "
                "Start Ray there with TENSORWAY_TOKEN_FILE at a place that it can write to."
            ) from None
    if find_token() != token:
        raise AuthenticationError(
            f"{token_source()} holds another token than the driver's, so this host's workers would be refused. "
            "Give both the same one, or remove this host's."
        )
