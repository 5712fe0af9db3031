#!/bin/bash
# As root: unshare -n bash private_slurm.sh FOLDER COMMAND...
# Runs COMMAND beside a one-node Slurm that listens only on the loopback of a private network namespace.
set -eu
folder=$1 && shift
host=$(hostname -s)
ip link set lo up
ip addr add 127.0.0.2/8 dev lo  # Slurm wants an address besides 127.0.0.1
mkdir -p "$folder/state" "$folder/spool"
mungekey --create --keyfile="$folder/key"
export SLURM_CONF=$folder/slurm.conf
printf '%s\n' ClusterName=test "SlurmctldHost=$host(127.0.0.1)" SlurmUser=root "AuthInfo=socket=$folder/socket" \
    CommunicationParameters=NoCtldInAddrAny,NoInAddrAny "StateSaveLocation=$folder/state" \
    "SlurmdSpoolDir=$folder/spool" "SlurmctldPidFile=$folder/controller.pid" "SlurmdPidFile=$folder/node.pid" \
    ProctrackType=proctrack/linuxproc TaskPlugin=task/none SelectType=select/cons_tres SelectTypeParameters=CR_CPU \
    SlurmdParameters=config_overrides SchedulerParameters=batch_sched_delay=0,sched_interval=1 ReturnToService=2 MinJobAge=7200 \
    "NodeName=$host NodeAddr=127.0.0.1 CPUs=2 RealMemory=8000" "PartitionName=test Nodes=ALL Default=YES State=UP" \
    >"$SLURM_CONF"
sed -i "s|^AuthInfo=.*|&,cred_expire=10|" "$SLURM_CONF"  # a requeued job waits this long, not two minutes

trap 'scancel --user=root; kill $(jobs -p); wait' EXIT
munged --foreground --force --key-file="$folder/key" --socket="$folder/socket" --pid-file="$folder/munge.pid" \
    --seed-file="$folder/seed" 2>"$folder/munge.log" &
until [ -S "$folder/socket" ]; do sleep 0.1; done
slurmctld -D -c 2>"$folder/controller.log" &
slurmd -D -c 2>"$folder/node.log" &
for _ in $(seq 60); do [ "$(sinfo -h -o %T 2>/dev/null)" = idle ] && break; sleep 0.5; done

# On a busy machine, Slurm may drain its node or hold a requeued job. That would leave the queue waiting for ever.
while sleep 5; do
    if sinfo -h -o %T | grep -Eq 'drain|down'; then scontrol update NodeName="$host" State=resume || :; fi
    squeue -h -o '%i %r' | awk '/[Hh]eld/ {print $1}' | xargs -r scontrol release || :
done >/dev/null 2>&1 &
"$@"
