#!/usr/bin/env bash
# Runs a Windows Python under Wine, with this checkout importable:  scripts/wine.sh -m tensorcheck scan model/
# The first call puts that Python and the packages into .venv-wine. It needs micromamba, and installs Wine if run as root.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
home=$root/.venv-wine
python=$home/python
packages=$python/Lib/site-packages

on_drive_z() { echo "Z:${1//\//\\}"; }

export WINEPREFIX=$home/prefix WINEARCH=win64 WINEDEBUG=-all
WINEPATH="$(on_drive_z "$python");$(on_drive_z "$python/Library/bin")"
export WINEPATH
# Nothing may open a window. Numba aborts in Wine's WMI, and NumPy in its C runtime, so Python's own is used.
export WINEDLLOVERRIDES='mscoree,mshtml,winedbg.exe,wbemprox=;ucrtbase=n,b'
unset PYTHONDONTWRITEBYTECODE # reading a module takes long enough here

install() {
  if ! command -v wine && [ "$(id -u)" = 0 ]; then
    apt-get update -qq
    apt-get install -y -qq --no-install-recommends wine wine64
  fi
  rm -rf "$home"
  micromamba create --quiet --yes --root-prefix "$home/mamba" --prefix "$python" \
    --override-channels --channel conda-forge --platform win-64 python=3.12

  # An old pip holds `requires-python` to its own Python. Any pip reads markers for Linux, and so would leave out colorama.
  python3 -m venv "$home/pip"
  "$home/pip/bin/pip" install --quiet --upgrade pip
  "$home/pip/bin/pip" install --quiet --no-compile --platform win_amd64 --python-version 3.12 --only-binary :all: \
    --target "$packages" "${root}[test]" colorama
  rm -r "$packages/tensorcheck"
  on_drive_z "$root" > "$packages/checkout.pth"

  # Rust's extensions take random numbers from a library that Wine 8 lacks. This one passes the call on.
  printf 'LIBRARY bcryptprimitives.dll\nEXPORTS\nProcessPrng=advapi32.SystemFunction036\n' > "$home/random.def"
  ld -m i386pep --shared --entry 0 --output "$python/bcryptprimitives.dll" "$home/random.def"

  wineboot --init
  touch "$home/installed"
}

[ "$home/installed" -nt "$root/pyproject.toml" ] || install >&2 < /dev/null

# Wine's services take two seconds to start, and would hold our pipes open. So they start apart, and stay for a minute.
if wineserver --persistent=60 < /dev/null &> /dev/null; then wineboot < /dev/null &> /dev/null; fi

# Python under Wine cannot start on a redirected file, so each stream is a pipe.
{ : | wine "$python/python.exe" "$@" 2>&1 >&3 | cat >&2; } 3>&1 | cat
