#!/usr/bin/env bash
# A local Airflow on loopback, with the DAGs of infra/airflow on generated data. Ctrl-C ends it.
set -euo pipefail
cd "$(dirname "$0")/.."
export AIRFLOW_HOME=$PWD/clickmill-demo/airflow PATH=$PWD/.venv/bin:$PATH SPARK_LOCAL_IP=127.0.0.1
export AIRFLOW__CORE__DAGS_FOLDER=$PWD/infra/airflow AIRFLOW__CORE__LOAD_EXAMPLES=false AIRFLOW__CORE__PARALLELISM=2
export AIRFLOW__CORE__HOSTNAME_CALLABLE=socket.gethostname
export AIRFLOW__API__HOST=127.0.0.1 AIRFLOW__API__PORT=${PORT:-8080} AIRFLOW__API__BASE_URL=http://127.0.0.1:${PORT:-8080}
export AIRFLOW_CONN_SPARK_DEFAULT='{"conn_type": "spark", "host": "local[*]"}'

[ -d "$AIRFLOW_HOME/data" ] || clickmill sample avito "$AIRFLOW_HOME/data" --rows 100000 --days 6 --daily
{ airflow db migrate && airflow dags reserialize && airflow dags unpause sample_daily; } >"$AIRFLOW_HOME/setup.log"

# `airflow standalone` would serve the tasks' logs on every interface.
trap 'jobs -p | xargs -r kill' EXIT
airflow api-server >"$AIRFLOW_HOME/api-server.log" 2>&1 &
# A task fails if the API is not listening yet.
until (: <"/dev/tcp/127.0.0.1/$AIRFLOW__API__PORT") 2>/dev/null; do kill -0 $! && sleep 1 || exit 1; done
airflow dag-processor >"$AIRFLOW_HOME/dag-processor.log" 2>&1 &
airflow scheduler --skip-serve-logs >"$AIRFLOW_HOME/scheduler.log" 2>&1 &
echo "Airflow is at $AIRFLOW__API__BASE_URL. The logs and the password of admin are in $AIRFLOW_HOME."
wait -n
