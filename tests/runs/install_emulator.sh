#!/usr/bin/env bash
# Installs the BigQuery emulator into build/bigquery-emulator, unless that is up to date.
# It needs Python 3.13: EMULATOR_PYTHON, python3.13 on PATH, or pyenv's.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
target=$here/../../build/bigquery-emulator
cmp -s "$here/emulator-requirements.txt" "$target/installed" && exit

python=
for candidate in "${EMULATOR_PYTHON:-python3.13}" "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.13*/bin/python; do
    if "$candidate" -c 'import sys; sys.exit(sys.version_info[:2] != (3, 13))' 2>/dev/null; then
        python=$candidate
        break
    fi
done
if [[ -z $python ]]; then
    echo "error: The BigQuery emulator needs Python 3.13, and none is on PATH or in pyenv." >&2
    echo "       Install one (pyenv install 3.13, or uv python install 3.13), or set EMULATOR_PYTHON to it." >&2
    exit 1
fi

"$python" -m venv --clear "$target"
"$target/bin/pip" install --quiet --no-deps --no-compile --requirement "$here/emulator-requirements.txt"
# DuckDB keeps its extensions under HOME, so the emulator gets a home of its own.
HOME=$target "$target/bin/python" - <<'PYTHON'
import pathlib, sysconfig, duckdb
for file in pathlib.Path(sysconfig.get_path("purelib")).glob("duckdb_extension_*/**/*.duckdb_extension"):
    duckdb.execute(f"FORCE INSTALL '{file}'")
PYTHON
cp "$here/emulator-requirements.txt" "$target/installed"
