#!/usr/bin/env bash
# Sets up, then checks every sample. Arguments go to `tilebook check`: --all, --devices all, --junit FILE, --help.
set -euo pipefail

# shellcheck source=set_env.sh
source "$(dirname -- "$(realpath -- "${BASH_SOURCE[0]}")")/../set_env.sh"
exec python3 -m tilebook check "$@"
