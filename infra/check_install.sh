#!/usr/bin/env bash
# Installs the last commit as a wheel and from git, each outside the clone, runs the demo there, and serves its model.
set -euo pipefail
clone=$(cd "$(dirname "$0")/.." && pwd)
uv() { bash "$clone/infra/uv.sh" "$@"; }
temporary_directory=$(mktemp -d)
trap 'rm -rf "$temporary_directory"' EXIT
cd "$temporary_directory"

serve_request='
import clickmill
ranker = clickmill.Ranker.load("export", allow_stale=True)
page = dict.fromkeys(column.name for column in ranker.input_columns if column.table == "searches")
page |= {"SearchDate": ranker.valid_until, "SearchQuery": "велосипед", "UserID": 7, "ObjectType": 3}
scores = ranker.score(page, {"AdID": [1, 2], "Position": [1, 7], "HistCTR": [0.01, None]})
assert len(scores) == 2 and all(0 < score < 1 for score in scores), scores
'

git clone --quiet "$clone" source
uv build --quiet --wheel --out-dir dist source
rm -rf source
for package in dist/*.whl "git+file://$clone"; do
    uv venv --quiet --clear --python "$clone/.venv/bin/python" venv
    uv pip install --quiet --python venv/bin/python "$package"
    demo_directory=$(mktemp -dp .)
    venv/bin/clickmill demo --dir "$demo_directory" --rows 20000 --json | grep '"workers": 1' >/dev/null
    # An empty environment has no Java.
    env -i PATH= venv/bin/clickmill export avito --store "$demo_directory/store" --output export >/dev/null
    rm -rf "$demo_directory"
    env -i PATH= venv/bin/python -c "$serve_request"
    error_output=$(venv/bin/clickmill demo --workers 2 2>&1) && exit 1
    grep "clickmill build-horovod" <<<"$error_output"
    echo "$package runs."
done
