"""A script that cleans up a private Ray when its driver exits, even by `kill -9`.

Ray returns from a shutdown before its workers have exited, and its agents can outlive a killed driver.
"""

import shutil
import sys
from contextlib import suppress

import psutil

MARKER_VARIABLE = "UNLEARN_RAY_FOLDER"
"""Set to the private Ray's directory in each of its processes, and in no other process."""


def _find_ray_processes(ray_directory: str) -> list[psutil.Process]:
    matches = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get(MARKER_VARIABLE) == ray_directory:
                matches.append(process)
    return matches


def main(ray_directory: str) -> None:
    sys.stdin.read()  # returns when the driver closes the pipe, or dies
    while processes := _find_ray_processes(ray_directory):
        for process in processes:
            with suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(processes, timeout=0.05)
    shutil.rmtree(ray_directory, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1])
