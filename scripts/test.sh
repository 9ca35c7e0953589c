#!/usr/bin/env bash
# Sets up, then lints, checks types and runs the tests. Arguments go to pytest, which runs at the checkout's root.
set -euo pipefail
cd -- "$(dirname -- "$(realpath -- "${BASH_SOURCE[0]}")")/.."

if ! command -v g++ >/dev/null; then
    echo "test.sh: the tests of the sim mode need g++. Run \`apt-get install g++\` or \`dnf install gcc-c++\`." >&2
    exit 2
fi
# Compiling every module that pip installs takes most of the set-up, and the tests import few of them. So Python compiles
# each when it is first imported, and keeps it for the many processes that the tests start.
unset PYTHONDONTWRITEBYTECODE
# shellcheck source=set_env.sh
PIP_COMPILE=false TILEBOOK_EXTRAS="test,models,cuda,${TILEBOOK_EXTRAS:-}" source ./set_env.sh

# Every step runs, so that a lint fault hides no failing test.
failed=()
step() {
    echo "== $*"
    python3 -m "$@" || failed+=("$*")
}
step ruff check .
step ruff format --check .
step mypy
echo "== lint-imports"
python3 -c 'from importlinter.cli import lint_imports_command as run; run()' --no-cache || failed+=(lint-imports)
# Each worker has a core's worth of work, so torch's own threads would only get in the way.
OMP_NUM_THREADS=${OMP_NUM_THREADS:-1} step pytest -n auto --maxprocesses 4 --dist worksteal "$@"

if ((${#failed[@]})); then
    printf 'FAILED: %s\n' "${failed[@]}" >&2
    exit 1
fi
