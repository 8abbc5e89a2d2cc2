"""Reports what a sandbox is like from the inside, by reading alone."""

import json
import os
import subprocess
from pathlib import Path


def lines(path):
    return Path(path).read_text().splitlines() if Path(path).exists() else []


status = dict(line.split(":\t", 1) for line in lines("/proc/self/status"))
mounts = {fields[1]: fields[3].split(",") for fields in map(str.split, lines("/proc/mounts"))}
devices = [line.split()[0] for line in lines("/proc/net/route")[1:]]
devices += [line.split()[-1] for line in lines("/proc/net/ipv6_route")]
interfaces = [path for path in Path("/sys/class/net").iterdir() if path.is_dir()]
workspace = os.statvfs("/workspace")

report = {
    "interfaces_up": [path.name for path in interfaces if int((path / "flags").read_text(), 16) & 1],
    "routes_out": [device for device in devices if device != "lo"],
    "is_root": os.getuid() == 0,
    "capabilities": int(status["CapEff"], 16) | int(status["CapBnd"], 16),
    "no_new_privileges": status["NoNewPrivs"] == "1",
    "root_is_read_only": "ro" in mounts["/"],
    "cwd": os.getcwd(),
    "workspace_mb": workspace.f_blocks * workspace.f_frsize >> 20,
    "init": lines("/proc/1/comm")[0],
    "environment": dict(os.environ),
}
subprocess.run(["agentctl", "submit", json.dumps(report)], check=True)
