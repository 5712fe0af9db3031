#!/usr/bin/env bash
# Runs a selection of the tests with each required library at its lower bound in setup.cfg. Arguments replace the selection.
set -euo pipefail
cd "$(dirname "$0")/.."
ENVIRONMENT_DIRECTORY=$PWD/build/lowest
PYTHON=$ENVIRONMENT_DIRECTORY/bin/python

# It also sees the packages of the calling environment: torch, pytest and the indirect dependencies are not installed again.
python -m venv "$ENVIRONMENT_DIRECTORY"
get_site_packages() { "$1" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }
get_site_packages python >"$(get_site_packages "$PYTHON")/calling_environment.pth"

python - >"$ENVIRONMENT_DIRECTORY/requirements.txt" <<'SCRIPT'
import configparser

config = configparser.ConfigParser()
config.read("setup.cfg")
print(config["options"]["install_requires"].replace(">=", "=="))
SCRIPT
"$PYTHON" -m pip install --quiet --no-compile --no-warn-conflicts --only-binary :all: -r "$ENVIRONMENT_DIRECTORY/requirements.txt"

[ $# -gt 0 ] || set -- tests/test_dependencies.py tests/test_hpc/test_settings.py tests/test_reion/io \
    tests/test_reion/simulators/test_labels.py tests/test_reion/test_{outputs,joint_repeats}.py
"$PYTHON" -m pytest "$@"
