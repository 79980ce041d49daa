#!/usr/bin/env bash
# Makes .venv ready to use. Each step is skipped once it is done, so a second run needs no network.
set -euo pipefail
cd "$(dirname "$0")/.."
source infra/system.sh
python=.venv/bin/python

get_java_version() {
    "${JAVA_HOME:+$JAVA_HOME/bin/}java" -version 2>&1 | sed -n 's/.* version "\([0-9]*\).*/\1/p' || true
}

set_up_java() {
    if [[ $(get_java_version) -lt 25 && -z ${JAVA_HOME:-} ]]; then
        require_packages "Java 25" openjdk-25-jre-headless java-25-openjdk-headless
    fi
    if [[ $(get_java_version) -lt 25 ]]; then
        echo "Clickmill needs Java 25. Set JAVA_HOME to one (now: ${JAVA_HOME:-unset})." >&2
        exit 2
    fi
}

set_up_python() {
    local expected_checksum checksum_file=.venv/clickmill.stamp
    expected_checksum=$( (pwd && cat pyproject.toml infra/requirements.txt) | sha256sum)
    if [ -x $python ] && [ "$(cat $checksum_file 2>/dev/null)" = "$expected_checksum" ]; then
        return
    fi
    echo "Installing the Python packages ..." >&2
    if ! $python -c "import sys; sys.exit(sys.version_info < (3, 15))" 2>/dev/null; then
        bash infra/uv.sh venv --quiet --clear --python "${PYTHON:-$(cat .python-version)}" .venv
    fi
    bash infra/uv.sh pip install --quiet --python $python --compile-bytecode --no-deps \
        --requirements infra/requirements.txt --editable .
    echo "$expected_checksum" >$checksum_file
}

set_up_horovod() {
    # A build that the user made with --nccl is kept.
    if compgen -G ".venv/lib/*/site-packages/horovod-*+nccl.*" >/dev/null; then
        return
    fi
    if ! $python -c "import sys, jobs.toolchain.horovod_wheel as wheel; sys.exit(not wheel.has_compiler())"; then
        require_packages "a C++ compiler, make and Python's headers" "g++, make, python3-dev" "gcc-c++ make python3-devel"
    fi
    $python -m jobs.build_horovod >/dev/null
}

set_up_java
set_up_python
$python -m jobs.jars delta
set_up_horovod
