#!/usr/bin/env bash
# Installs the peers in an environment of their own. With `--pin`, it first rewrites their pins from requirements.in.
set -euo pipefail
cd "$(dirname "$0")/../../.."
here=benchmarks/training/peers
environment=.cache/peers
python=3.14 # FBGEMM has no build for a later one.

if [ "${1:-}" = --pin ]; then
    # TorchRec asks for the CUDA build of FBGEMM, which would overwrite the CPU build's files.
    bash infra/uv.sh pip compile $here/requirements.in --no-emit-package fbgemm-gpu --python-version $python \
        --no-header --no-annotate --quiet --output-file $here/requirements.txt
fi
if ! cmp --silent $here/requirements.txt $environment/installed.txt; then
    echo "Installing the peers ..." >&2
    bash infra/uv.sh venv --quiet --clear --python $python $environment
    bash infra/uv.sh pip install --quiet --python $environment/bin/python --compile-bytecode --no-deps \
        --requirements $here/requirements.txt
    cp $here/requirements.txt $environment/installed.txt
fi
