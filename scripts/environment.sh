# Sourced by the other scripts. `use_environment FOLDER PIP_ARGUMENTS...` makes a virtual
# environment, builds and installs the checkout into it unless that is up to date, and enters it.
cd "$(dirname "${BASH_SOURCE[0]}")/.."
export PYTHON=${PYTHON:-python$(<.python-version)}
# Only what is imported gets compiled, and each of the many processes would otherwise do that again.
unset PYTHONDONTWRITEBYTECODE

use_environment() {
    local folder=$1 stamp
    shift
    stamp=$folder/installed-$(echo "$*" | cksum | cut -d' ' -f1)
    [ -d "$folder" ] || "$PYTHON" -m venv "$folder"
    if [ ! -e "$stamp" ] || [ -n "$(find csrc setup.py pyproject.toml -newer "$stamp")" ]; then
        "$folder/bin/pip" install --quiet --no-compile "$@"
        touch "$stamp"
    fi
    PATH=$(realpath "$folder")/bin:$PATH
}
