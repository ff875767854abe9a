#!/usr/bin/env bash
# Starts a Slurm of three nodes and an SSH server in the folder $1, and keeps them until its input closes.
# The daemons listen on every address, so this must run in network, UTS, mount and PID namespaces of its own.
set -euo pipefail
home=$1
[ $$ = 1 ]
cd "$home"
ip link set lo up
ip link add fabric type veth peer name fabric-peer
ip address add 10.77.0.1/24 dev fabric
for link in fabric fabric-peer; do ip link set $link up; done
hostname cluster
# As Debian writes it. A job must find the real address by itself.
printf '127.0.0.1 localhost\n127.0.1.1 cluster\n' > hosts
mount --bind hosts /etc/hosts
for private in /run /etc/slurm; do mount -t tmpfs -o mode=755 tmpfs $private; done
mkdir -p /run/munge /run/sshd state

cat > /etc/slurm/slurm.conf <<CONF
ClusterName=test
SlurmctldHost=cluster(10.77.0.1)
SlurmUser=root
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
ReturnToService=2
MinJobAge=3600
# As on many clusters, a job gets only what it asks for.
JobRequeue=0
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=4096
NodeName=DEFAULT CPUs=8 RealMemory=32000
StateSaveLocation=$home/state
SlurmdSpoolDir=$home/spool-%n
SlurmctldPidFile=$home/slurmctld.pid
SlurmdPidFile=$home/slurmd-%n.pid
SlurmctldLogFile=$home/slurmctld.log
SlurmdLogFile=$home/slurmd-%n.log
NodeName=n1 NodeHostname=cluster NodeAddr=10.77.0.1 Port=17001
NodeName=n2 NodeHostname=cluster NodeAddr=10.77.0.1 Port=17002
NodeName=n3 NodeHostname=cluster NodeAddr=10.77.0.1 Port=17003
PartitionName=test Nodes=n[1-3] Default=YES
CONF
(umask 077 && head -c 1024 /dev/urandom > /run/munge/key)
munged --force --key-file /run/munge/key --log-file munged.log --seed-file /run/munge/seed
slurmctld
for node in n1 n2 n3; do slurmd -N $node; done

for key in host-key user-key; do ssh-keygen -q -t ed25519 -N '' -f $key; done
/usr/sbin/sshd -f /dev/null -h "$home/host-key" -E "$home/sshd.log" -o "AuthorizedKeysFile=$home/user-key.pub" \
    -o StrictModes=no -o PasswordAuthentication=no -o "Subsystem=sftp internal-sftp"
echo "cluster $(cat host-key.pub)" > /run/known_hosts
printf 'GlobalKnownHostsFile /run/known_hosts\nUserKnownHostsFile /dev/null\n' > /run/ssh_config
mount --bind /run/ssh_config /etc/ssh/ssh_config

for _ in $(seq 300); do
    [ "$(sinfo -h -t idle -o %D)" = 3 ] && echo ready && break
    sleep 0.2
done
cat > /dev/null
