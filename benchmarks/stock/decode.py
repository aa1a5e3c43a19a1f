"""Decodes, resizes and crops JPEGs in a bare pool of Pillow processes, and prints the time that takes.

python -m benchmarks.stock.decode JPEGS COUNT PROCESSES
"""

import io
import json
import multiprocessing
import sys
import time
from pathlib import Path

from PIL import Image


def decode_file(path: Path) -> float:
    start_time = time.process_time()
    image = Image.open(io.BytesIO(path.read_bytes())).convert("RGB")
    width, height = (side * 256 // min(image.size) for side in image.size)
    left, top = (width - 224) // 2, (height - 224) // 2
    image.resize((width, height), Image.Resampling.BILINEAR).crop(
        (left, top, left + 224, top + 224)
    ).tobytes()
    return time.process_time() - start_time


if __name__ == "__main__":
    paths, count = sorted(Path(sys.argv[1]).rglob("*.JPEG")), int(sys.argv[2])
    with multiprocessing.get_context("fork").Pool(int(sys.argv[3])) as pool:
        start_time = time.perf_counter()
        cpu_seconds = sum(
            pool.imap_unordered(decode_file, (paths[row % len(paths)] for row in range(count)), 16)
        )
        print(json.dumps({"cpu_s": cpu_seconds, "wall_s": time.perf_counter() - start_time}))
