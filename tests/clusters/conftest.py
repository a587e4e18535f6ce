"""Two hosts on this machine. Each has its own network, name, clock and shared memory, and one cable joins them."""

import os
import shlex
import subprocess
import time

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
    def __init__(self, folder):
        self.folder, self.holders = folder, {}
        # MPICH's UCX would see one kernel, and go round the cable through shared memory.
        self.env = os.environ | {"PATH": f"{folder}:{os.environ['PATH']}", "UCX_TLS": "tcp,self"}
        (folder / "ssh").write_text(SSH.format(folder=folder))
        (folder / "ssh").chmod(0o755)
        (folder / "hosts").write_text("127.0.0.1 localhost\n10.77.0.1 node1\n10.77.0.2 node2\n")

    def start(self):
        for number, name in enumerate(NAMES):
            script = (
                f"hostname {name} && mount --bind {self.folder}/hosts /etc/hosts && mount -t tmpfs none /dev/shm && "
                f"mount -t sysfs none /sys && ip link set lo up && echo $$ >{self.folder}/{name}.pid && exec cat"
            )
            spaces = ["--net", "--uts", "--mount", "--time", f"--monotonic={5000 * number}", "--fork", "--kill-child"]
            self.holders[name] = subprocess.Popen(["unshare", *spaces, "sh", "-c", script], stdin=subprocess.PIPE)
            wait_until((self.folder / f"{name}.pid").exists, f"{name} is up", 5)
        self.do("node1", f"ip link add eth0 type veth peer name eth0 netns {self.pid('node2')}")
        for number, name in enumerate(NAMES, 1):
            self.do(name, f"ip address add 10.77.0.{number}/24 dev eth0")
            self.do(name, "ip link set eth0 up")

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


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    pair = Hosts(tmp_path_factory.mktemp("hosts"))
    try:
        pair.start()
        yield pair
    finally:
        pair.stop()
