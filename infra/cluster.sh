#!/usr/bin/env bash
# Builds a cluster of three hosts in network namespaces, and runs tests/cluster on it. Nothing in it has a route out.
#   head: S3 (SeaweedFS), MLflow, Spark's master and the tests      node1, node2: a Spark worker and sshd each
# Needs root, iproute2, OpenSSH's server and client, and SeaweedFS's `weed`.
set -euo pipefail
cd "$(dirname "$0")/.."
export PATH=$PWD/.venv/bin:$PATH:/usr/sbin
for tool in ip sshd ssh weed; do
    command -v $tool >/dev/null || { echo "This needs \`$tool\` on PATH." >&2 && exit 2; }
done
work=$(mktemp -d)
hosts=(head node1 node2)

take_down() {
    for host in "${hosts[@]}"; do
        ip netns pids "clickmill-$$-$host" | xargs -r kill -9 || true
        ip netns delete "clickmill-$$-$host" || true
    done
    rm -rf "$work"
}
trap take_down EXIT

# on HOST COMMAND...: with that host's network, name and /etc/hosts.
on() {
    # shellcheck disable=SC2016
    ip netns exec "clickmill-$$-$1" unshare --uts sh -c \
        'hostname "$1" && mount --bind "$0/hosts" /etc/hosts && shift && exec "$@"' "$work" "$@"
}

# serve HOST NAME COMMAND...
serve() {
    on "$1" "${@:3}" >"$work/$1-$2.log" 2>&1 &
    disown
}

wait_for() {
    on head timeout 120 bash -c "until (: </dev/tcp/$1/$2) 2>/dev/null; do sleep 0.5; done" ||
        { tail -n 20 "$work"/*.log && exit 1; }
}

echo "127.0.0.1 localhost" >"$work/hosts"
for number in 0 1 2; do
    host=${hosts[number]} space=clickmill-$$-${hosts[number]}
    echo "10.77.0.$((number + 1)) $host" >>"$work/hosts"
    ip netns add "$space"
    if [ "$host" = head ]; then
        ip -n "$space" link add eth0 type bridge
    else
        ip -n "$space" link add eth0 type veth peer name "$host" netns "clickmill-$$-head"
        ip -n "clickmill-$$-head" link set "$host" master eth0 up
    fi
    ip -n "$space" address add "10.77.0.$((number + 1))/24" dev eth0
    ip -n "$space" link set eth0 up
    ip -n "$space" link set lo up
done

unset "${!AWS_@}" {http,https,all}_proxy {HTTP,HTTPS,ALL}_PROXY
export AWS_ACCESS_KEY_ID=cluster AWS_SECRET_ACCESS_KEY=cluster-secret AWS_REGION=us-east-1
export AWS_ENDPOINT_URL=http://head:8333 AWS_EC2_METADATA_DISABLED=true
export MLFLOW_TRACKING_URI=http://head:5000 MLFLOW_DISABLE_TELEMETRY=true MLFLOW_SERVER_ENABLE_JOB_EXECUTION=false
export PYSPARK_PYTHON=$PWD/.venv/bin/python JAVA_TOOL_OPTIONS=-XX:TieredStopAtLevel=1

mkdir -p "$work/bin" "$work/s3" /run/sshd
ssh-keygen -q -t ed25519 -N "" -f "$work/key"
echo "node1,node2 $(cat "$work/key.pub")" >"$work/known_hosts"
printf '#!/bin/sh\nexec %s -F none -i %s -o UserKnownHostsFile=%s "$@"\n' \
    "$(command -v ssh)" "$work/key" "$work/known_hosts" >"$work/bin/ssh"
chmod +x "$work/bin/ssh"

serve head s3 env -C "$work" weed server -s3 -ip=head -dir="$work/s3" -volume.max=0 -master.volumeSizeLimitMB=256 \
    -master.telemetry=false
serve head mlflow env -C "$work" mlflow server --host head --workers 1 --allowed-hosts head:5000
serve head spark spark-class org.apache.spark.deploy.master.Master --host head --webui-port 0
for host in node1 node2; do
    serve $host spark spark-class org.apache.spark.deploy.worker.Worker spark://head:7077 --cores 1 --work-dir "$work/$host"
    serve $host sshd "$(command -v sshd)" -D -e -f /dev/null -h "$work/key" -o AuthorizedKeysFile="$work/key.pub" \
        -o StrictModes=no -o PasswordAuthentication=no -o "SetEnv=$(env | grep '^AWS_' | xargs)"
done
wait_for head 8333 && wait_for head 5000 && wait_for head 7077 && wait_for node1 22 && wait_for node2 22

PATH=$work/bin:$PATH CLICKMILL_TEST_CLUSTER=spark://head:7077 on head pytest tests/cluster "$@"
