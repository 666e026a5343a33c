"""Writes the tensors of a safetensors file in another container, into a folder.

python scripts/bench/containers.py KIND SOURCE FOLDER
"""

import hashlib
import json
import sys
import tarfile
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np


def arrays(source: Path) -> dict[str, np.ndarray]:
    """Maps the tensors, which are all BF16."""
    with source.open("rb") as file:
        header = json.loads(file.read(size := int.from_bytes(file.read(8), "little")))
    header.pop("__metadata__", None)
    data = np.memmap(source, np.uint8, "r", 8 + size)
    stored = {name: (data[slice(*entry["data_offsets"])], entry["shape"]) for name, entry in header.items()}
    return {name: np.asarray(x).view(ml_dtypes.bfloat16).reshape(shape) for name, (x, shape) in stored.items()}


def write_tar(source: Path, folder: Path) -> None:
    with tarfile.open(folder / "model.tar", "w") as archive:
        archive.add(source, "model.safetensors")


def write_tgz(source: Path, folder: Path) -> None:
    from zlib_ng import gzip_ng_threaded

    packed = gzip_ng_threaded.open(folder / "model.tar.gz", "wb", compresslevel=6, threads=-1)
    with packed, tarfile.open(fileobj=packed, mode="w|", bufsize=1 << 20, copybufsize=1 << 20) as archive:
        archive.add(source, "model.safetensors")


def write_zip(source: Path, folder: Path) -> None:
    with zipfile.ZipFile(folder / "model.zip", "w") as archive:
        archive.write(source, "model.safetensors")


def write_ollama(source: Path, folder: Path) -> None:
    import gguf

    (blobs := folder / "blobs").mkdir()
    writer = gguf.GGUFWriter(blob := blobs / "new", "flux")
    for name, x in arrays(source).items():
        writer.add_tensor(name, x.view(np.uint8), raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    with blob.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    layer = {"mediaType": "application/vnd.ollama.image.model", "digest": f"sha256:{digest}"}
    layer["size"] = blob.rename(blobs / f"sha256-{digest}").stat().st_size
    (tags := folder / "manifests/registry.ollama.ai/library/bench").mkdir(parents=True)
    (tags / "latest").write_text(json.dumps({"schemaVersion": 2, "layers": [layer]}))


def write_hdf5(source: Path, folder: Path) -> None:
    """Marks BF16 as Keras does."""
    import h5py

    with h5py.File(folder / "model.weights.h5", "w") as file:
        for name, x in arrays(source).items():
            file.create_dataset(name.replace(".", "/"), data=x.view("V2")).attrs["dtype"] = "bfloat16"


def write_orbax(source: Path, folder: Path) -> None:
    import orbax.checkpoint as ocp

    with ocp.StandardCheckpointer() as saver:
        saver.save(folder / "1", arrays(source))


if __name__ == "__main__":
    kind, *paths = sys.argv[1:]
    globals()[f"write_{kind}"](*map(Path, paths))
