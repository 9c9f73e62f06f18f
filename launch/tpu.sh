#!/usr/bin/env bash
# Runs mmjax on every host of a Cloud TPU, where it must be installed with its tpu and gcs extras:
#   launch/tpu.sh my-tpu us-central2-b --config=cifar_score --workdir=gs://my-bucket/cifar
# The run goes on if the connection drops, and logs to mmjax.log on each host. To stop it, send
# SIGTERM to its Python process on any one host.
set -euo pipefail

usage="Give the TPU's name and zone, then the arguments of mmjax."
name=${1:?$usage}
zone=${2:?$usage}
shift 2

run=$(printf '%q ' "${PYTHON:-python3}" -m mmjax.main "$@" --distributed)
# A bucket has no locks, so each host refuses a second run.
exec gcloud compute tpus tpu-vm ssh "$name" --zone="$zone" --worker=all \
  --command="set -o pipefail; trap '' HUP; flock --nonblock --verbose .mmjax.lock $run 2>&1 | tee -pa mmjax.log"
