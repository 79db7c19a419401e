"""`moegraph doctor`: what is installed, and whether the kernels work on this machine."""

import argparse
import time

import torch

from moegraph.tools.doctor import inventory, probes


def add_options(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def run(options: argparse.Namespace) -> int:
    """Prints the findings. Returns 1 if a test fails or torch sees an unusable GPU, else 0."""
    gpus = inventory.gpus()
    for label, text in inventory.describe(gpus):
        print(f"{label + ':':<15}{text}")

    devices = [torch.device("cpu"), *(gpu.device for gpu in gpus if gpu.obstacle is None)]
    print(flush=True)
    passed = [
        _report(name, probe, device)
        for device in devices
        for name, probe in probes.suited_to(device).items()
    ]
    healthy = all(passed) and all(gpu.obstacle is None for gpu in gpus)
    print("\n" + ("All tests passed." if healthy else "moegraph does not work here: see above."))
    if len(devices) == 1:
        print("No GPU was tested.")
    return 0 if healthy else 1


def _report(name: str, probe: probes.Probe, device: torch.device) -> bool:
    start = time.perf_counter()
    failure = None
    try:
        probe(device)
    except Exception as error:  # whatever it is, the other tests still have something to tell
        failure = f"FAILED: {error}"
    outcome = failure or f"ok ({time.perf_counter() - start:.1f} s)"
    print(f"{device!s:<8}{name:<24}{outcome}", flush=True)
    return failure is None
