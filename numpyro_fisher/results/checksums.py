"""The checksums of a saved file.

HDF5's Fletcher-32 protects arrays for any reader. It omits scalars and strings, it accepts a zeroed
chunk, and HDF5 can loop forever on a corrupted heap. So a CRC-32 of the whole file follows HDF5's
end-of-file address, where other readers ignore it and other writers drop it.
"""

import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

_CHECKSUM_SIZE, _BLOCK_SIZE = 4, 2**20


def create_encoding(groups: Mapping[str, Any]) -> dict[str, dict[str, dict[str, Any]]]:
    """The ``encoding`` of ``DataTree.to_netcdf``."""
    return {
        f"/{group}": {
            name: {"fletcher32": True}
            for name, x in dataset.variables.items()
            if x.ndim and x.size and x.dtype.kind in "biufcmM"
        }
        for group, dataset in groups.items()
    }


def append_checksum(path: Path) -> None:
    with path.open("r+b") as file:
        file.write(_compute_checksum(file, path.stat().st_size))


def validate_checksum(path: Path) -> None:
    """Raise ``ValueError`` on a mismatch. A file with no checksum, as older ones are, passes."""
    with path.open("rb") as file:
        superblock = file.read(48)
        offset = 28 if superblock[8:9] >= b"\2" else 40  # by the superblock's version
        end_address = int.from_bytes(superblock[offset : offset + 8], "little")
        if path.stat().st_size != end_address + _CHECKSUM_SIZE:
            return
        if _compute_checksum(file, end_address) != file.read():
            raise ValueError("it fails its checksum")


def _compute_checksum(file: BinaryIO, size: int) -> bytes:
    """Of the first ``size`` bytes, after which it leaves the file's position."""
    checksum = file.seek(0)
    for start in range(0, size, _BLOCK_SIZE):
        checksum = zlib.crc32(file.read(min(_BLOCK_SIZE, size - start)), checksum)
    return checksum.to_bytes(_CHECKSUM_SIZE, "little")
