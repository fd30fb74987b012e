"""The saves and loads of the population benchmark, with no tuner: what the disk alone takes."""

import os
import sys
import zlib

from benchmarks import work

_case, process_number, sync = sys.argv[1:]
weights = work.population_state()
for round_ in range(work.ROUNDS):
    for member in range(work.MEMBERS // 2):
        name = f"{work.FOLDER}/{process_number}-{member}"
        if round_ > 0:
            with open(name, "rb", buffering=0) as file:
                file.readinto(weights)
            zlib.crc32(weights)
        zlib.crc32(weights)
        with open(f"{name}.partial", "wb", buffering=0) as file:
            file.write(weights)
            if sync == "fsync":
                os.fsync(file.fileno())
        if round_ > 0:
            os.remove(name)  # Renaming over a file would make ext4 flush it.
        os.rename(f"{name}.partial", name)
