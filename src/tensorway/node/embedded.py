"""The process behind local_node(). It reports one line of JSON, and stops when its standard input closes."""

import json
import sys

from tensorway.errors import TensorwayError
from tensorway.net.address import Address
from tensorway.node.server import NodeOptions, run_node


def report(**fields: str) -> None:
    print(json.dumps(fields), flush=True)


def main() -> None:
    options = NodeOptions(listen=Address("127.0.0.1", 0), private=True, **json.loads(sys.argv[1]))
    try:
        run_node(options, lambda address: report(address=str(address)), stop_fds=[sys.stdin.fileno()])
    except TensorwayError as error:
        report(error=type(error).__name__, message=str(error))


if __name__ == "__main__":
    main()
