# Sourced with $root set: `set_up EXTRA...` makes $root/.venv hold the locked packages, and sets $python.
# It needs nothing newer than macOS's bash 3.2. PYTHON=... chooses the interpreter.

set_up() {
    local venv="$root/.venv" base candidate stamp extra missing="" status=0
    python="$venv/bin/python"
    stamp=$(cat "$root/pyproject.toml" "$root/requirements.lock" | cksum)
    for extra in "$@"; do
        [ "$(cat "$venv/ready-$extra" 2>/dev/null)" = "$stamp" ] || missing=yes
    done
    # Another PYTHON needs another .venv.
    if [ -n "${PYTHON:-}" ] && [ -x "$python" ] && [ "$("$PYTHON" -VV)" != "$("$python" -VV)" ]; then
        touch "$venv/unfinished"
    fi
    [ -z "$missing" ] && [ -x "$python" ] && [ ! -e "$venv/unfinished" ] && return

    # The locked torch has wheels for Python 3.11 to 3.14.
    for candidate in "${PYTHON:-python3}" python3.14 python3.13 python3.12 python3.11 ""; do
        base=$candidate
        [ -n "${PYTHON:-}" ] && break
        "$base" -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 15))' 2>/dev/null && break
    done
    "$base" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null ||
        { echo "error: FedGate needs Python 3.11 to 3.14: install one, or set PYTHON" >&2; exit 1; }

    echo "setting up $venv" >&2
    # An interrupted pip can leave half a package that counts as installed, so start afresh after one.
    if [ -e "$venv/unfinished" ]; then rm -rf "$venv"; fi
    mkdir -p "$venv"
    touch "$venv/unfinished"
    # Colab's and Debian's Python may lack ensurepip. Their own pip can then install the new one.
    if [ ! -x "$python" ] && ! "$base" -m venv "$venv" >/dev/null 2>&1; then
        { "$base" -m venv --without-pip "$venv" && "$base" -m pip --python "$python" install --quiet pip; } ||
            { echo "error: $base can make no environment with pip: install python3-venv" >&2; exit 1; }
    fi
    "$python" -c '
import sys, tomllib
with open(sys.argv[1], "rb") as file:
    toml = tomllib.load(file)
extras = toml["project"]["optional-dependencies"] | toml["dependency-groups"]
print(*toml["project"]["dependencies"], *(package for name in sys.argv[2:] for package in extras[name]), sep="\n")
' "$root/pyproject.toml" "$@" >"$venv/wanted.txt"
    if [ "$(uname)" = Linux ] && ! command -v nvidia-smi >/dev/null && ! "$python" -c 'import torch' 2>/dev/null; then
        echo "This machine has no NVIDIA GPU, and PyPI's torch brings 2.9 GB of CUDA. To go without, press Ctrl-C," >&2
        echo "and run again after: export PIP_EXTRA_INDEX_URL=https://download.pytorch.org/whl/cpu" >&2
    fi
    trap 'exit 130' INT
    "$python" -m pip install --quiet -r "$venv/wanted.txt" -c "$root/requirements.lock" || status=$?
    # A pip that gave up by itself, as it does offline, has broken nothing.
    [ "$status" -gt 128 ] || rm "$venv/unfinished"
    if [ "$status" != 0 ]; then
        echo "error: pip could not install the packages: see above, and run again." \
            "This needs Linux, WSL on Windows, or macOS 14 on Apple silicon." >&2
        exit 1
    fi
    for extra in "$@"; do echo "$stamp" >"$venv/ready-$extra"; done
}
