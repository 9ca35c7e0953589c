# shellcheck shell=bash
# Source this in bash or zsh, from any folder, as often as you like. It loads CANN where that is installed, defaults
# TILE_FWK_DEVICE_ID, and makes and activates .venv if the current Python lacks our packages. See docs/install.md.
#
# This runs in the user's shell: once sourced it must never `exit`, change an option, or leave a name behind.

if [ -z "${BASH_VERSION:-}${ZSH_VERSION:-}" ]; then
    echo "set_env.sh: this needs bash or zsh. Start one of them, and source it there." >&2
    return 2
fi
if [[ ${ZSH_EVAL_CONTEXT:-} == toplevel ]] || ! (return 0 2>/dev/null); then
    echo "set_env.sh: this changes the shell that it runs in, so source it: source $0" >&2
    exit 2
fi

_tilebook_load_cann() {
    local folders folder entry
    if [[ -d ${ASCEND_HOME_PATH:-} ]]; then
        # The user has chosen a CANN. Loading it again would only lengthen the paths.
        [[ :${LD_LIBRARY_PATH:-} == *":$ASCEND_HOME_PATH"* ]] && return 0
        folders=("$ASCEND_HOME_PATH" "$(dirname -- "$ASCEND_HOME_PATH")")
    else
        folders=({"${HOME:-}",/usr/local}/Ascend/{cann,ascend-toolkit})
    fi
    for folder in "${folders[@]}"; do
        [[ -f $folder/set_env.sh ]] || continue
        # CANN's script is written for bash alone, reads unset variables, and may exit. So it runs in a bash of its
        # own, and only what it exported comes back.
        while IFS= read -r -d '' entry; do
            case ${entry%%=*} in
                _ | SHLVL | PWD | OLDPWD | PS1 | SHELLOPTS | BASHOPTS | *[!A-Za-z0-9_]*) ;;
                *) export "${entry?}" ;;
            esac
        done < <(bash -c 'set +eu; script=$1; shift; source "$script" >&2; env -0' bash "$folder/set_env.sh")
        [[ -d ${ASCEND_HOME_PATH:-} ]] && return 0
        echo "set_env.sh: $folder/set_env.sh did not set ASCEND_HOME_PATH to a folder. Mend that CANN install." >&2
        return 2
    done
}

# CANN 9.1 and later bring a PyPTO, and only that one compiles with their headers. It must come ahead of pip's.
_tilebook_prefer_canns_pypto() {
    local packages=${ASCEND_HOME_PATH:-}/python/site-packages
    if [[ -d $packages/pypto && :${PYTHONPATH:-}: != *":$packages:"* ]]; then
        export PYTHONPATH=$packages${PYTHONPATH:+:$PYTHONPATH}
    fi
}

# `import pypto` aborts Python if it cannot make its folders in HOME, and a sample imports it before tilebook.
_tilebook_replace_unwritable_home() {
    [[ -n ${HOME:-} ]] && mkdir -p -- "$HOME/.pypto" 2>/dev/null && [[ -w $HOME/.pypto && -w $HOME ]] && return 0
    [[ -w $1 ]] || return 0
    export PYPTO_HOME=${PYPTO_HOME:-$1/.cache/pypto} TILEBOOK_CACHE_DIR=${TILEBOOK_CACHE_DIR:-$1/.cache/tilebook}
    export MPLCONFIGDIR=${MPLCONFIGDIR:-$1/.cache/matplotlib}
    [[ -n ${ASCEND_WORK_PATH:-} ]] || export ASCEND_PROCESS_LOG_PATH=${ASCEND_PROCESS_LOG_PATH:-$1/.cache/log}
}

# Prints the first Python that PyPTO has a wheel for.
_tilebook_find_python() {
    local candidates python found
    candidates=(python3 "$1/.venv/bin/python" python3.12 python3.11 python3.10)
    [[ -n ${TILEBOOK_PYTHON:-} ]] && candidates=("$TILEBOOK_PYTHON")
    for python in "${candidates[@]}"; do
        if "$python" -c 'import sys; sys.exit(not (3, 10) <= sys.version_info[:2] <= (3, 12))' 2>/dev/null; then
            printf '%s' "$python"
            return 0
        fi
    done
    python=${TILEBOOK_PYTHON:-python3}
    found=$("$python" --version 2>&1) || found="not there"
    echo "set_env.sh: PyPTO needs Python 3.10, 3.11 or 3.12, and $python is $found." \
        "Install one of those, and put it on PATH or name it: export TILEBOOK_PYTHON=/path/to/python3.11" >&2
    return 2
}

# Not by the venv's own `activate`, which holds its path as code: wrong once moved, or if it has a quote or a dollar.
_tilebook_activate() {
    export VIRTUAL_ENV=$1
    [[ $PATH == "$1/bin:"* ]] || export PATH=$1/bin:$PATH
    hash -r 2>/dev/null
    # Another venv's `deactivate` restores a PATH from before both.
    typeset -f deactivate >/dev/null || deactivate() {
        PATH=${PATH//"${VIRTUAL_ENV:-}/bin:"/}
        unset VIRTUAL_ENV
        unset -f deactivate
    }
}

_tilebook_set_env() {
    [[ -n ${ZSH_VERSION:-} ]] && emulate -L zsh
    local root python venv
    root=$(dirname -- "$(realpath -- "$1")") || return 2
    _tilebook_load_cann || return 2
    _tilebook_prefer_canns_pypto
    _tilebook_replace_unwritable_home "$root"
    export TILE_FWK_DEVICE_ID=${TILE_FWK_DEVICE_ID:-0}
    python=$(_tilebook_find_python "$root") || return 2
    venv=$("$python" "$root/scripts/prepare_python.py" </dev/null) || return 2
    [[ -z $venv ]] || _tilebook_activate "$venv"
    command -v g++ >/dev/null ||
        echo "set_env.sh: there is no g++, which the sim mode needs. Run \`apt-get install g++\` or" \
            "\`dnf install gcc-c++\`; until then, use --run_mode emu." >&2
    return 0
}

_tilebook_finish() {
    unset -f _tilebook_load_cann _tilebook_prefer_canns_pypto _tilebook_replace_unwritable_home
    unset -f _tilebook_find_python _tilebook_activate _tilebook_set_env _tilebook_finish
    return "$1"
}

# shellcheck disable=SC2296  # zsh's name for the file being sourced
_tilebook_set_env "${BASH_SOURCE[0]:-${(%):-%x}}" || { _tilebook_finish 2; return; }
_tilebook_finish 0
