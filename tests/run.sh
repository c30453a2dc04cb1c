#!/usr/bin/env bash
# Lint, types and tests. Arguments go to pytest.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." >/dev/null && pwd)
. "$root/env.sh"
set_up video plots dev
cd "$root"
"$python" -m ruff check .
"$python" -m ruff format --check .
# mypy needs the package as it is installed: a folder, with fedgate.py as its __init__.py.
package=.mypy_cache/source/fedgate
rm -rf "$package" && mkdir -p "$package"
cp -R ./*.py backends beyond proto footage nodes experiment runtime screening "$package"
mv "$package/fedgate.py" "$package/__init__.py"
# In the same run, bench/ and examples/ find `fedgate` in that folder.
"$python" -m mypy "$package" bench examples
exec "$python" -m pytest "$@"
