# Sourced by the other scripts.

# require_packages DESCRIPTION APT_DEPENDS DNF_PACKAGES: installs them as root; otherwise prints the install command.
require_packages() {
    local line
    if command -v apt-get >/dev/null; then
        line="apt-get update -qq && apt-get satisfy -y -qq --no-install-recommends \"$2\""
    elif command -v dnf >/dev/null; then
        line="dnf install -y -q $3"
    else
        echo "Clickmill needs $1. Install that, then run this again." >&2
        exit 2
    fi
    if [ "$(id -u)" != 0 ]; then
        printf "Clickmill needs %s. Run this line, then try again:\n    sudo sh -c '%s'\n" "$1" "$line" >&2
        exit 2
    fi
    echo "Installing $1 ..." >&2
    DEBIAN_FRONTEND=noninteractive sh -c "$line" >&2
}
