#!/usr/bin/env bash
# Runs mmjax as several processes on this machine, each with one GPU if there are any:
#   launch/local.sh 8 --config=cifar_score --workdir=runs/cifar
set -euo pipefail

count=${1:?Give the number of processes, then the arguments of mmjax.}
shift
python=${PYTHON:-python3}
port=$("$python" -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')

pids=()
signal=TERM
trap 'kill -TERM "${pids[@]}" 2>/dev/null || true' TERM
# A first Ctrl-C lets them save, and a second doesn't.
trap 'kill "-$signal" "${pids[@]}" 2>/dev/null || true; signal=KILL' INT
for ((id = 0; id < count; id++)); do
  JAX_LOCAL_DEVICE_IDS=$id no_grpc_proxy=127.0.0.1 "$python" -m mmjax.main "$@" \
    --coordinator="127.0.0.1:$port" --processes="$count" --process-id="$id" &
  pids+=($!)
done

status=0
for pid in "${pids[@]}"; do
  # A signal ends `wait` early, while the process is still saving.
  while kill -0 "$pid" 2>/dev/null; do wait "$pid" || true; done
  wait "$pid" || status=$?
done
exit "$status"
