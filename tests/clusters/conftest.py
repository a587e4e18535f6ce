"""Hosts on this machine. Each has its own network, name, clock and shared memory, and a cable to one switch."""

import os
import shlex
import subprocess
import time
from contextlib import ExitStack, contextmanager

import pytest
from driver import BIN, Run, read_report

NAMES = ("node1", "node2")

SSH = """#!/bin/sh
# Stands in for ssh: a fresh environment and home folder on the host, in a process that does not die with this one.
while case $1 in -o | -l | -p) shift ;; -*) ;; *) false ;; esac; do shift; done
holder=$(cat "{folder}/$1.pid") || exit 255
shift
exec 3<&0
setsid nsenter -t "$holder" -n -u -m -T env -i PATH={folder}:/usr/bin:/bin HOME=/ sh -c "$*" <&3 &
wait $!
"""


def wait_until(condition, what, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.1)


class Hosts:
    def __init__(self, folder, count=2):
        self.folder, self.holders = folder, {}
        self.names = [f"node{number}" for number in range(1, count + 1)]
        # MPICH's UCX would see one kernel, and go round the cable through shared memory.
        self.env = os.environ | {"PATH": f"{folder}:{os.environ['PATH']}", "UCX_TLS": "tcp,self"}
        (folder / "ssh").write_text(SSH.format(folder=folder))
        (folder / "ssh").chmod(0o755)
        (folder / "hosts").write_text("127.0.0.1 localhost\n" + "".join(f"{self.address(n)} {n}\n" for n in self.names))

    def address(self, name):
        return f"10.77.0.{self.names.index(name) + 1}"

    def start(self):
        for number, name in enumerate([*self.names, "switch"]):
            script = (
                f"hostname {name} && mount --bind {self.folder}/hosts /etc/hosts && mount -t tmpfs none /dev/shm && "
                f"mount -t sysfs none /sys && ip link set lo up && echo $$ >{self.folder}/{name}.pid && exec cat"
            )
            spaces = ["--net", "--uts", "--mount", "--time", f"--monotonic={5000 * number}", "--fork", "--kill-child"]
            self.holders[name] = subprocess.Popen(["unshare", *spaces, "sh", "-c", script], stdin=subprocess.PIPE)
            wait_until((self.folder / f"{name}.pid").exists, f"{name} is up", 5)
        self.do("switch", "sh -c 'ip link add bridge type bridge && ip link set bridge up'")
        for name in self.names:
            self.do("switch", f"ip link add {name} type veth peer name eth0 netns {self.pid(name)}")
            self.do("switch", f"ip link set {name} master bridge up")
            self.do(name, f"ip address add {self.address(name)}/24 dev eth0")
            self.do(name, "ip link set eth0 up")

    @contextmanager
    def changed(self, name, change, undo):
        self.do(name, change)
        try:
            yield
        finally:
            self.do(name, undo)

    @contextmanager
    def slowed(self, name, rate):
        """Its cable, in both directions."""
        with ExitStack() as stack:
            for place, port in ((name, "eth0"), ("switch", name)):
                shaping = f"tc qdisc add dev {port} root tbf rate {rate} burst 32k latency 200ms"
                stack.enter_context(self.changed(place, shaping, f"tc qdisc del dev {port} root"))
            yield

    def unplugged(self, name):
        return self.changed("switch", f"ip link set {name} down", f"ip link set {name} up")

    def cut_off(self, name, other):
        """Only from that one: its packets go to an address that nobody has."""
        entry = f"{self.address(other)} dev eth0"
        return self.changed(name, f"ip neigh replace {entry} lladdr 02:00:00:00:00:01", f"ip neigh del {entry}")

    def stop(self):
        for holder in self.holders.values():
            holder.stdin.close()
            holder.wait()

    def pid(self, name):
        return (self.folder / f"{name}.pid").read_text().strip()

    def spawn(self, name, *command, env=None, cwd=None, **options):
        enter = ["nsenter", "-t", self.pid(name), "-n", "-u", "-m", "-T", f"--wdns={cwd or self.folder}"]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True} | options
        return subprocess.Popen([*enter, *map(str, command)], env=self.env | (env or {}), **options)

    def do(self, name, command, **options):
        process = self.spawn(name, *shlex.split(command), **options)
        output = process.communicate(timeout=600)[0]
        assert process.returncode == 0, output
        return output

    def begin(self, out, command, *arguments, before=(), **options):
        return self.spawn("node1", *before, BIN / "isograd", command, "--out", out, *arguments, **options)

    def end(self, process, out):
        output = process.communicate(timeout=900)[0]
        assert (out / "report.json").exists(), output
        return Run(process.returncode, output, read_report(out), out)

    def run(self, out, command, *arguments, **options):
        return self.end(self.begin(out, command, *arguments, **options), out)

    def ranks_left(self, name):
        listed = self.do(name, f"sh -c 'pgrep --ns {self.pid(name)} --nslist net -f [.]isograd- || true'")
        return listed.split()


def hosts_by_rank(case):
    return [rank["host"] for rank in case["ranks"]]


@contextmanager
def started(folder, count):
    cluster = Hosts(folder, count)
    try:
        cluster.start()
        yield cluster
    finally:
        cluster.stop()


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    with started(tmp_path_factory.mktemp("hosts"), 2) as pair:
        yield pair
