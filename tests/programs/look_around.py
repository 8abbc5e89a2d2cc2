"""Reports what a sandbox is like from the inside."""

import errno
import fcntl
import json
import os
import socket
import struct
import subprocess
import threading
from pathlib import Path

SIOCGIFFLAGS = 0x8913


def lines(path):
    return Path(path).read_text().splitlines() if Path(path).exists() else []


def is_up(name):
    answer = fcntl.ioctl(socket.socket(), SIOCGIFFLAGS, struct.pack("16s24x", name.encode()))
    return struct.unpack_from("16xH", answer)[0] & 1


def limit(*files):
    """The first number in whichever of these cgroup files there is."""
    found = [line for file in files for line in lines("/sys/fs/cgroup/" + file)]
    return int(found[0].split()[0]) if found else None


def size_mb(folder):
    disk = os.statvfs(folder)
    return disk.f_blocks * disk.f_frsize >> 20


def most_threads():
    threading.stack_size(64 << 10)
    done, threads = threading.Event(), []
    try:
        while len(threads) < 600:
            thread = threading.Thread(target=done.wait)
            thread.start()
            threads.append(thread)
    except RuntimeError:
        pass
    done.set()
    for thread in threads:
        thread.join()
    return len(threads)


def has_our_filter():
    """Without it the kernel would refuse this family too, but for want of a capability."""
    try:
        socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
    except OSError as error:
        return error.errno == errno.ENOSYS
    return False


status = dict(line.split(":\t", 1) for line in lines("/proc/self/status"))
mounts = [fields[1] for fields in map(str.split, lines("/proc/mounts"))]
devices = [line.split()[0] for line in lines("/proc/net/route")[1:]]
devices += [line.split()[-1] for line in lines("/proc/net/ipv6_route")]

report = {
    "interfaces_up": [name for _, name in socket.if_nameindex() if is_up(name)],
    "routes_out": [device for device in devices if device != "lo"],
    "localhost": socket.gethostbyname("localhost"),
    "user": os.getuid(),
    "capabilities": int(status["CapEff"], 16) | int(status["CapBnd"], 16),
    "no_new_privileges": status["NoNewPrivs"] == "1",
    "has_seccomp": status["Seccomp"] == "2" and has_our_filter(),
    "makes_user_namespaces": subprocess.run(["unshare", "--user", "true"]).returncode == 0,
    "root_is_read_only": bool(os.statvfs("/").f_flag & os.statvfs("/usr").f_flag & os.ST_RDONLY),
    "writable_mb": {it: size_mb(it) for it in mounts if os.path.isdir(it) and os.access(it, os.W_OK)},
    "sees_the_host": os.path.exists(os.environ["HOST_FILE"]),
    "cwd": os.getcwd(),
    "owns_cwd": os.stat(".").st_uid == os.getuid(),
    "init": lines("/proc/1/comm")[0],
    "memory_bytes": limit("memory.max", "memory/memory.limit_in_bytes"),
    "cpu_quota": limit("cpu.max", "cpu/cpu.cfs_quota_us"),
    "is_held_to_512_threads": 490 < most_threads() < 512,
    "environment": dict(os.environ),
}
# These hold the sandbox's own terminals and message queues, and no files.
for folder in ["/dev/pts", "/dev/mqueue"]:
    report["writable_mb"].pop(folder, None)
subprocess.run(["agentctl", "submit", json.dumps(report)], check=True)
