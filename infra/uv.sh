#!/usr/bin/env bash
# Runs uv with pip's index and certificate settings. A machine without uv gets a private copy through pip.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
source "$here/system.sh"

private=${XDG_CACHE_HOME:-~/.cache}/clickmill/uv
uv=$(command -v uv || echo "$private/bin/uv")
if [ ! -x "$uv" ]; then
    python3 -m pip --version >/dev/null 2>&1 || require_packages "pip" python3-pip python3-pip
    python3 -m pip install --quiet --disable-pip-version-check --upgrade --target "$private" "uv>=0.14,<0.15" >&2
fi

pip_settings=$(python3 -m pip config list 2>/dev/null || true)

# inherit PIP_KEY UV_VARIABLE. As in pip, the environment comes before [install], and that before [global].
inherit() {
    local variable=PIP_${1^^} section value
    variable=${variable//-/_}
    value=${!2:-${!variable:-}}
    for section in install global; do
        value=${value:-$(sed -n "s/^$section\.$1='\(.*\)'$/\1/p" <<<"$pip_settings" | tail -n 1)}
    done
    read -r value <<<"${value//\\n/ }"
    [ -z "$value" ] || export "$2=$value"
}
[ -n "${UV_INDEX_URL:-}" ] || inherit index-url UV_DEFAULT_INDEX
inherit extra-index-url UV_EXTRA_INDEX_URL
inherit trusted-host UV_INSECURE_HOST
inherit cert SSL_CERT_FILE
export UV_SYSTEM_CERTS=${UV_SYSTEM_CERTS:-true}

exec "$uv" "$@"
