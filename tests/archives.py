"""Archives, as the standard library writes them."""

import io
import tarfile
import zipfile

from tensorcheck.compressions import zstd

ENDINGS = "zip", "deflated.zip", "tar", "tar.gz", "tar.bz2", "tar.xz", "tar.zst"


def write_archive(path, members):
    """The suffix gives the kind. A member is its bytes, or in a tar archive the name to which it is a link."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".zip":
        method = zipfile.ZIP_DEFLATED if "deflated" in path.name else zipfile.ZIP_STORED
        with zipfile.ZipFile(path, "w", method) as archive:
            for name, data in members.items():
                archive.writestr(name, data)
        return path
    with tarfile.open(path, "w:" + {".gz": "gz", ".bz2": "bz2", ".xz": "xz"}.get(path.suffix, "")) as archive:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            if isinstance(data, str):
                info.type, info.linkname = tarfile.SYMTYPE, data
            else:
                info.size = len(data)
            archive.addfile(info, io.BytesIO(data) if info.size else None)
    if path.suffix == ".zst":
        path.write_bytes(zstd().compress(path.read_bytes()))
    return path


def files_in(folder):
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)
