"""The workers that TF_CONFIG lists, and the GPUs that they share. It imports no TensorFlow."""

import json
import os
import subprocess

from tf_crobust.errors import UserError, first_line


def workers() -> tuple[list[str], int]:
    """The address of each worker, with the chief's first, and this process's place among them."""
    try:
        config = json.loads(os.environ.get("TF_CONFIG") or "{}")
        cluster, task = config.get("cluster", {}), config.get("task", {})
        chiefs, others = cluster.get("chief", []), cluster.get("worker", [])
        place = int(task.get("index", 0)) + len(chiefs) * (task.get("type") == "worker")
    except (ValueError, AttributeError) as error:
        raise UserError(f"TF_CONFIG is not a JSON object: {first_line(error)}.") from error
    return [*chiefs, *others], place


def gpus() -> list[str]:
    """Those that CUDA_VISIBLE_DEVICES allows, or else all that the driver lists."""
    if (allowed := os.getenv("CUDA_VISIBLE_DEVICES")) in ("", "-1"):
        return []
    try:
        listed = subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=10).stdout
    except (OSError, subprocess.TimeoutExpired):
        return []
    count = sum(line.startswith(b"GPU") for line in listed.splitlines())
    return allowed.split(",") if allowed and count else list(map(str, range(count)))


def take_own_gpu() -> None:
    """Gives workers that share a host one GPU each. CUDA reads this once, for every library."""
    addresses, place = workers()
    hosts = [address.rpartition(":")[0] for address in addresses]
    if place < len(hosts) and hosts.count(hosts[place]) > 1 and (known := gpus()):
        os.environ["CUDA_VISIBLE_DEVICES"] = known[hosts[:place].count(hosts[place]) % len(known)]
