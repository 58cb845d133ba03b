"""What a run takes from its surroundings when the caller does not say."""

import getpass
import os
import subprocess

from tensorway import settings

_CI_COMMITS = ("GITHUB_SHA", "CI_COMMIT_SHA", "BUILDKITE_COMMIT", "CIRCLE_SHA1", "GIT_COMMIT")


def current_user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user often has no name.
        return f"uid-{os.getuid()}"


def current_commit() -> str | None:
    if commit := settings.variable("COMMIT") or next(filter(None, map(os.environ.get, _CI_COMMITS)), None):
        return commit
    try:
        found = subprocess.run(
            ["git", "rev-parse", "--verify", "--quiet", "HEAD"], capture_output=True, text=True, timeout=10, check=False
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    return found.stdout.strip() or None


def new_run_id() -> str:
    return f"run-{os.urandom(8).hex()}"
