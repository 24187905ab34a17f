#!/usr/bin/env bash
# A real two-node Slurm on one machine, on loopback, for as long as a command runs (default: a shell).
# Needs root, and Debian's slurmctld, slurmd, slurm-client and munge. Jobs in the partition "urgent" pre-empt others.
#
#   sudo bash slurm/local_cluster.sh
#   sudo bash slurm/local_cluster.sh sbatch --wait --nodes 2 slurm/job.sh adapt.py --data_dir sample_data
set -euo pipefail
state=$(mktemp -d /tmp/slurm.XXXXXX) # a short path, since a socket's path has a length limit
daemons=()
stop() {
  timeout 10 scancel --full --signal KILL --user "$(id -un)" 2>/dev/null || true
  for _ in {1..20}; do
    [ "$(timeout 2 squeue --noheader --states running,completing 2>/dev/null)" ] || break
    sleep 1
  done
  kill "${daemons[@]}" 2>/dev/null || true
  wait
  rm -rf "$state"
}
export SLURM_CONF=$state/slurm.conf GLOO_SOCKET_IFNAME=lo
trap stop EXIT

chmod 755 "$state"
mkdir "$state"/{controller,n1,n2}
echo CgroupPlugin=cgroup/v1 >"$state/cgroup.conf"
cat >"$SLURM_CONF" <<CONF
ClusterName=local
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort=17000
SlurmUser=root
AuthInfo=socket=$state/munge.socket,cred_expire=5
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation=$state/controller
SlurmdSpoolDir=$state/%n
SlurmctldPidFile=$state/controller.pid
SlurmdPidFile=$state/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
NodeName=n1 NodeHostname=localhost NodeAddr=127.0.0.1 Port=17001 CPUs=1
NodeName=n2 NodeHostname=localhost NodeAddr=127.0.0.1 Port=17002 CPUs=1
PartitionName=normal Nodes=n[1-2] Default=YES
PartitionName=urgent Nodes=n[1-2] PriorityTier=2
CONF

start() {
  "$@" >>"$state/log" 2>&1 &
  daemons+=($!)
}
await() {
  for _ in {1..120}; do
    ! "$@" || return 0
    sleep 0.5
  done
  cat "$state/log" >&2
  echo "error: the cluster did not start" >&2
  exit 1
}
both_idle() { [ "$(sinfo --noheader --partition normal --format '%D %t' 2>/dev/null)" = "2 idle" ]; }

mungekey --create --keyfile "$state/munge.key"
start munged --foreground --socket "$state/munge.socket" --key-file "$state/munge.key" \
  --pid-file "$state/munge.pid" --seed-file "$state/munge.seed"
await test -S "$state/munge.socket"
start slurmctld -D
start slurmd -D -N n1
start slurmd -D -N n2
await both_idle
echo "The cluster is up: SLURM_CONF=$SLURM_CONF"
"${@:-bash}"
