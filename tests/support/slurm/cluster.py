"""A real slurmctld with several slurmd, which listen everywhere and so get a network namespace."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import psutil

import namespaces
from harness import wait_for
from regrow.infra.system import processes

HOSTS = ["n1", "n2", "n3", "n4"]
_PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"
_CLIENTS = ("sbatch", "scancel", "scontrol", "sinfo", "squeue", "srun")
_CONFIG = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd-%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1,bf_interval=2
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
ReturnToService=2
MessageTimeout=5
KillWait=30
GresTypes=gpu
NodeName=DEFAULT CPUs=2 RealMemory=8000
NodeName=n[1-4] NodeHostname=localhost NodeAddr=127.0.0.1 Port=[17001-17004] Gres=gpu:1
NodeName=head NodeHostname=localhost NodeAddr=127.0.0.1 Port=17005
PartitionName=train Nodes=n[1-4] Default=YES MaxTime=1-0
PartitionName=urgent Nodes=n[1-4] PriorityTier=2
PartitionName=cpu Nodes=head
"""


def why_unavailable():
    programs = ("slurmctld", "slurmd", "munged", *_CLIENTS)
    if not all(shutil.which(program, path=_PATH) for program in programs):
        return "needs Slurm: run tests/support/slurm/install.sh"
    return "needs root" if os.getuid() else namespaces.why_unavailable()


class Cluster:
    def __enter__(self):
        with contextlib.ExitStack() as held:
            # A socket's path is short, and munged wants every folder above it open to all.
            self.folder = Path(held.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
            self.folder.chmod(0o755)
            self._namespace = held.enter_context(namespaces.loopback_only())
            self._daemons, self._dead = {}, set()
            held.callback(self._shut_down)
            self._configure()
            with self.entered():
                self._boot()
            self._held = held.pop_all()
        return self

    def __exit__(self, *_):
        self._held.close()

    def entered(self):
        return namespaces.visit(self._namespace)

    def _configure(self):
        folder = self.folder
        host = socket.gethostname().partition(".")[0]
        (folder / "slurm.conf").write_text(_CONFIG.format(folder=folder, host=host))
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (folder / "gres.conf").write_text("NodeName=n[1-4] Name=gpu File=/dev/null\n")
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))
        self.env = {"PATH": _PATH, "SLURM_CONF": str(folder / "slurm.conf")}
        (folder / "bin").mkdir()
        (folder / "tmp").mkdir()
        (folder / "calls").touch(0o666)

    def wrap(self, client, how='exec {} "$@"'):
        """What Regrow finds on its PATH notes the call, and then runs Slurm's own command."""
        real = how.format(shutil.which(client, path=_PATH))
        wrapper = self.folder / "bin" / client
        wrapper.write_text(f'#!/bin/bash\necho "{client} $*" >>{self.folder}/calls\n{real}\n')
        wrapper.chmod(0o755)

    def _boot(self):
        files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        flags = [f"--{flag}={self.folder}/munge.{end}" for flag, end in files.items()]
        self._start("munged", "munged", "--foreground", *flags)
        wait_for((self.folder / "munge.socket").exists, "munged")
        self.reset()

    def _start(self, name, *words):
        if name not in self._daemons:
            with (self.folder / f"{name}.out").open("a") as log:
                self._daemons[name] = psutil.Popen(
                    words, env=self.env, cwd=self.folder, stdout=log, stderr=log
                )

    def start_slurmctld(self):
        self._start("slurmctld", "slurmctld", "-D")
        wait_for(lambda: "UP" in self.run("scontrol", "ping", check=False), "slurmctld")

    def start_host(self, host):
        self._start(host, "slurmd", "-D", "-N", host)

    def stop_slurmctld(self):
        daemon = self._daemons.pop("slurmctld")
        daemon.terminate()
        daemon.wait()

    def reset(self):
        """Every node idle, and no job."""
        for client in _CLIENTS:
            self.wrap(client)
        self.start_slurmctld()
        for host in self._dead - self._daemons.keys():  # or its jobs would linger for KillWait
            self.run("scontrol", "update", f"NodeName={host}", "State=DOWN", "Reason=dead")
        self._dead.clear()
        for host in [*HOSTS, "head"]:
            self.start_host(host)
        self.run("scancel", "--me")
        for host, state in self.states().items():
            if state.startswith(("down", "drain", "fail")):
                self.run("scontrol", "update", f"NodeName={host}", "State=RESUME", check=False)
        self._until_idle()
        # Once a machine has gone down under an exclusive job, slurmctld 22.05 leaves it idle for
        # three minutes after each later job, whatever is queued. Only a restart cures that.
        # The log tells, as the machine may have come back by itself.
        if "DOWN" in (log := self.folder / "slurmctld.log").read_text():
            self.stop_slurmctld()
            log.unlink()
            self.start_slurmctld()
            self._until_idle()
        self.run("scontrol", "update", "PartitionName=train", "GraceTime=120")
        (self.folder / "calls").write_text("")

    def _until_idle(self):
        wait_for(lambda: set(self.states().values()) == {"idle"} and not self.jobs(), "idle nodes")

    def _shut_down(self):
        for process in self._steps() + list(self._daemons.values()):
            processes.kill_tree(process)
        for daemon in self._daemons.values():
            daemon.wait()

    def _steps(self, host=None):
        """A slurmstepd leaves its slurmd's family, and is known by the log that it writes."""
        found, log = [], f"{self.folder}/slurmd-{host}.log" if host else f"{self.folder}/slurmd-"
        for process in psutil.process_iter(["name"]):
            with contextlib.suppress(psutil.Error):
                if process.info["name"] == "slurmstepd" and any(
                    file.path.startswith(log) for file in process.open_files()
                ):
                    found.append(process)
        return found

    def kill_host(self, host):
        """As a power cut. Returns the processes that it had."""
        daemon = self._daemons.pop(host)
        self._dead.add(host)
        victims = [
            one for top in [daemon, *self._steps(host)] for one in processes.with_descendants(top)
        ]
        processes.send_signal(victims, signal.SIGSTOP)  # or some could report the others' end
        processes.send_signal(victims, signal.SIGKILL)
        daemon.wait()
        return victims

    @contextlib.contextmanager
    def frozen(self, host):
        """Its slurmd answers nobody."""
        self._daemons[host].suspend()
        try:
            yield
        finally:
            self._daemons[host].resume()

    def run(self, *words, check=True, **options):
        options = {"env": self.env, "capture_output": True, "text": True} | options
        result = subprocess.run(list(map(str, words)), **options)
        assert not (check and result.returncode), result.stderr
        return result.stdout.strip()

    def occupy(self, *flags):
        """Somebody else's job. Returns its id."""
        words = ["--parsable", "--exclusive", "--output=/dev/null", "--wrap=exec sleep 3000"]
        return self.run("sbatch", *words, *flags)

    def allocate(self, nodes, gpus="--gres=gpu:1"):
        """As salloc. Returns the job's id."""
        job = self.occupy(f"--nodes={nodes}", "--no-kill", gpus, "--time=30")
        wait_for(lambda: self.jobs(f"--job={job}", "--state=RUNNING"), "the allocation")
        return job

    def end_in(self, job, seconds):
        """Brings its time limit forward."""
        self.run("scontrol", "update", f"JobId={job}", f"EndTime=now+{seconds}seconds")

    def states(self):
        lines = self.run("sinfo", "--noheader", "--Node", "--format=%N %T").splitlines()
        return dict(line.split() for line in lines)

    def reason(self, host):
        return self.run("sinfo", "--noheader", f"--nodes={host}", "--format=%E")

    def jobs(self, *flags):
        fields = {"id": "%i", "state": "%T", "host": "%N", "name": "%j", "comment": "%k"}
        fields |= {"excluded": "%x", "account": "%a", "gres": "%b", "limit": "%l", "nice": "%y"}
        lines = self.run("squeue", "--noheader", f"--format={'|'.join(fields.values())}", *flags)
        return [dict(zip(fields, line.split("|"), strict=True)) for line in lines.splitlines()]

    def job_of(self, node):
        return next(job for job in self.jobs() if job["comment"].endswith(f"={node}"))

    def calls(self):
        """Each use of Slurm's commands by anything but the test itself."""
        return (self.folder / "calls").read_text().strip().split("\n")
