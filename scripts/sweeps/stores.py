"""Has the real libraries write archives, HDF5, Zarr, Orbax and Flax's files, and holds a scan to what they load.

python scripts/sweeps/stores.py [--fuzz ROUNDS] [--seed WORD] [CASE...]

With `--fuzz`, each case is damaged so many times. A scan must end, and must not pass what its library refuses or loads
with other values than the scan has seen. It needs keras, orbax-checkpoint, flax and zarr beside the `dev` extra.
"""

import argparse
import gzip
import io
import logging
import multiprocessing
import os
import random
import shutil
import sys
import tarfile
import tempfile
import time
import warnings
import zipfile
from collections import Counter
from functools import partial
from pathlib import Path

os.environ |= {"KERAS_BACKEND": "torch", "XLA_FLAGS": "--xla_force_host_platform_device_count=4"}
warnings.simplefilter("ignore")
logging.disable(logging.CRITICAL)

import h5py  # noqa: E402
import ml_dtypes  # noqa: E402
import numpy as np  # noqa: E402
import safetensors.numpy  # noqa: E402

import tensorcheck  # noqa: E402

PATIENCE = 20  # seconds for a library to load a damaged file
RANDOM = np.random.default_rng(0)
CASES = {}  # each with a function that writes a path, and one that gives the arrays at that path by their names


def noise(*shape, dtype="float32"):
    values = RANDOM.standard_normal(shape) * (9 if "int" in dtype else 0.02)
    return np.asarray(values).astype(getattr(ml_dtypes, dtype, dtype))


def arrays(*dtypes):
    some = {"fc.weight": noise(70, 90), "fc.bias": noise(90), "conv.weight": noise(3, 5, 7, 11), "scale": noise()}
    return some | {f"as_{dtype}": noise(33, 17, dtype=dtype) for dtype in ("float16", "float64", "int32", *dtypes)}


def flat(tree, way=()):
    if not isinstance(tree, dict | list | tuple):
        return {} if tree is None else {".".join(way): np.asarray(tree)}
    items = tree.items() if isinstance(tree, dict) else enumerate(tree)
    return {name: x for key, branch in items for name, x in flat(branch, (*way, str(key))).items()}


def write_tar(mode, form, path):
    data = safetensors.numpy.save(arrays())
    with tarfile.open(path, mode, format=form) as archive:
        for name, contents in ("notes.txt", b"trained"), ("long" * 20 + "/" + "name" * 15 + "/model.safetensors", data):
            member = tarfile.TarInfo(name)
            member.size = len(contents)
            archive.addfile(member, io.BytesIO(contents))


def load_tar(path):
    if path.suffix == ".gz":  # `tarfile` stops before the CRC
        gzip.decompress(path.read_bytes())
    with tarfile.open(path) as archive:
        return safetensors.numpy.load(archive.extractfile(archive.getmembers()[1]).read())


def write_zip(method, path):
    with zipfile.ZipFile(path, "w", method) as archive:
        archive.writestr("model.safetensors", safetensors.numpy.save(arrays()))


def load_zip(path):
    return safetensors.numpy.load(zipfile.ZipFile(path).read("model.safetensors"))


CASES["pax.tar"] = partial(write_tar, "w", tarfile.PAX_FORMAT), load_tar
CASES["ustar.tar"] = partial(write_tar, "w", tarfile.USTAR_FORMAT), load_tar
for ending in "gz", "bz2", "xz":
    CASES[f"gnu.tar.{ending}"] = partial(write_tar, f"w:{ending}", tarfile.GNU_FORMAT), load_tar
CASES["stored.zip"] = partial(write_zip, zipfile.ZIP_STORED), load_zip
CASES["deflated.zip"] = partial(write_zip, zipfile.ZIP_DEFLATED), load_zip


def write_export(path):
    import torch

    model = torch.nn.Sequential(torch.nn.Linear(9, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 8)).eval()
    model[2].weight = torch.nn.Parameter(torch.randn(8, 16)[:, ::2].T)
    torch.export.save(torch.export.export(model, (torch.ones(2, 9),)), path)


def load_export(path):
    import torch

    return {name: x.detach().numpy() for name, x in torch.export.load(path).state_dict.items()}


CASES["exported.pt2"] = write_export, load_export


def write_hdf5(file_options, options, path):
    with h5py.File(path, "w", **file_options) as file:
        for name, x in (arrays("complex64", "bool") | {"turned": noise(40, 9).astype(">f4")}).items():
            chunks = {"chunks": tuple(min(n, 32) for n in x.shape), **options} if options and x.ndim else {}
            file.create_dataset(name.replace(".", "/"), data=x, **chunks)


def load_hdf5(path):
    def take(name, item):
        if isinstance(item, h5py.Dataset):
            x = np.asarray(item[()])
            found[name.replace("/", ".")] = x.view(ml_dtypes.bfloat16) if x.dtype.kind == "V" else x

    found = {}
    with h5py.File(path, "r") as file:
        file.visititems(take)
    return found


CASES["plain.h5"] = partial(write_hdf5, {}, {}), load_hdf5
CASES["latest.h5"] = partial(write_hdf5, {"libver": "latest"}, {"shuffle": False}), load_hdf5
CASES["userblock.h5"] = partial(write_hdf5, {"userblock_size": 512}, {}), load_hdf5
CASES["userchunks.h5"] = partial(write_hdf5, {"userblock_size": 8192}, {"shuffle": False}), load_hdf5
CASES["gzip.h5"] = partial(write_hdf5, {}, {"compression": "gzip", "shuffle": True, "fletcher32": True}), load_hdf5
CASES["lzf.h5"] = partial(write_hdf5, {}, {"compression": "lzf"}), load_hdf5
CASES["shuffled-lzf.h5"] = partial(write_hdf5, {}, {"compression": "lzf", "shuffle": True}), load_hdf5


def write_keras(dtype, path):
    import keras

    layers = keras.layers.Dense(32, dtype=dtype), keras.layers.BatchNormalization(), keras.layers.Dense(10)
    model = keras.Sequential([keras.Input((16,)), *layers])
    model.compile("adam", "mse")
    model.fit(noise(8, 16), noise(8, 10), verbose=0)
    (model.save_weights if ".weights" in path.name else model.save)(path)


CASES["net.keras"] = (
    partial(write_keras, "float32"),
    lambda path: load_hdf5(io.BytesIO(zipfile.ZipFile(path).read("model.weights.h5"))),
)
CASES["net.weights.h5"] = partial(write_keras, "bfloat16"), load_hdf5
CASES["legacy.h5"] = partial(write_keras, "float32"), load_hdf5


def three_layers():
    import keras

    return keras.Sequential([keras.Input((32,)), *(keras.layers.Dense(32) for _ in range(3))])


def write_keras_shards(path):
    path.mkdir()
    three_layers().save_weights(path / "m.weights.json", max_shard_size=4100 / 2**30)


def load_keras_shards(path):
    """Keras says nothing of some lost shards, so its model must also end up with the stored values."""
    (model := three_layers()).load_weights(path / "m.weights.json")
    stored = {name: x for shard in path.glob("*.h5") for name, x in load_hdf5(shard).items()}
    if sorted(x.tobytes() for x in model.get_weights()) != sorted(x.tobytes() for x in stored.values()):
        raise ValueError("Keras has loaded other values")
    return stored


CASES["keras-shards"] = write_keras_shards, load_keras_shards


def write_flax(chunk_bytes, path):
    from flax import serialization

    serialization.MAX_CHUNK_SIZE = chunk_bytes
    path.write_bytes(serialization.to_bytes({"step": np.int32(3), "params": arrays("bfloat16")}))


def load_flax(path):
    from flax import serialization

    return flat(serialization.msgpack_restore(path.read_bytes()))


CASES["flax_model.msgpack"] = partial(write_flax, 1 << 30), load_flax
CASES["checkpoint_3"] = partial(write_flax, 5000), load_flax


def write_zarr(version, options, path):
    import numcodecs
    import zarr

    group, options = zarr.open_group(path, mode="w", zarr_format=version), dict(options)
    if codecs := options.get("compressors"):
        options["compressors"] = [
            getattr(zarr.codecs if version == 3 else numcodecs, name)() for name in codecs.split()
        ]
    for name, x in arrays("complex64", "bool").items():
        own = options | {"chunks": tuple(min(n, 16) for n in x.shape)}
        own |= {"shards": tuple(2 * n for n in own["chunks"]) or None} if "shards" in own else {}
        group.create_array(name.replace(".", "/"), data=x, config={"write_empty_chunks": True}, **own)


def load_zarr(path):
    import zarr

    members = zarr.open_group(path, mode="r").members(max_depth=None)
    return {name.replace("/", "."): np.asarray(x[...]) for name, x in members if isinstance(x, zarr.Array)}


for name, version, options in [
    ("v2", 2, {}),
    ("v2-plain", 2, {"compressors": None, "chunk_key_encoding": {"name": "v2", "separator": "/"}}),
    ("v2-blosc", 2, {"compressors": "Blosc", "order": "F"}),
    ("v2-zlib", 2, {"compressors": "Zlib"}),
    ("v2-bz2", 2, {"compressors": "BZ2", "order": "F"}),
    ("v3", 3, {}),
    ("v3-plain", 3, {"compressors": None}),
    ("v3-gzip", 3, {"compressors": "GzipCodec"}),
    ("v3-blosc", 3, {"compressors": "BloscCodec"}),
    ("v3-crc", 3, {"compressors": "ZstdCodec Crc32cCodec"}),
    ("v3-shards", 3, {"shards": True}),
]:
    CASES[f"{name}.zarr"] = partial(write_zarr, version, options), load_zarr


def write_orbax(path, **options):
    import jax
    import optax
    import orbax.checkpoint as ocp
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    mesh = Mesh(np.reshape(jax.devices(), (2, 2)), ("x", "y"))
    params = {name: jax.numpy.asarray(x) for name, x in arrays("bfloat16", "float8_e4m3fn").items()}
    for name, axes in {"rows": ("x", None), "columns": (None, "y"), "both": ("x", "y")}.items():
        params[name] = jax.device_put(noise(64, 96), NamedSharding(mesh, PartitionSpec(*axes)))
    tree = {"params": params, "opt_state": optax.adam(1e-3).init({"w": params["rows"]}), "step": 7, "none": None}
    tree |= {"note": "text", "key": jax.random.key(0), "counts": np.arange(5)}
    if not options.pop("has_shardings", True):
        handler = ocp.type_handlers.ArrayHandler(enable_write_sharding_file=False)
        options["type_handler_registry"] = ocp.type_handlers.create_type_handler_registry(
            (jax.Array, handler),
            (int, ocp.type_handlers.ScalarHandler()),
            (np.ndarray, ocp.type_handlers.NumpyHandler()),
            (str, ocp.type_handlers.StringHandler()),
        )
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)).save(path, tree)


def load_orbax(path):
    """Restores with the saved shardings, on this host's devices.

    A plain restore also refuses sound saves: those of a host with other devices, and those written without shardings.
    """
    import jax
    import orbax.checkpoint as ocp

    def how(saved):
        is_an_array = type(saved) is ocp.metadata.ArrayMetadata
        if is_an_array and (saved.sharding or not (path / "_sharding").exists()):
            return ocp.ArrayRestoreArgs(sharding=on_this_host(saved.sharding))
        return ocp.RestoreArgs()

    def values(x):
        is_a_key = isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
        return None if isinstance(x, str) else jax.random.key_data(x) if is_a_key else x

    checkpointer = ocp.PyTreeCheckpointer()
    saved = checkpointer.metadata(path).item_metadata.tree
    return flat(jax.tree.map(values, checkpointer.restore(path, restore_args=jax.tree.map(how, saved))))


def on_this_host(saved):
    import jax

    if not hasattr(saved, "partition_spec"):
        return jax.sharding.SingleDeviceSharding(jax.devices()[0])
    devices = jax.tree.leaves(saved.device_mesh.mesh) if saved.device_mesh else []
    ids = sorted({device.id for device in devices})
    for device in devices:
        device.id = ids.index(device.id)
    return saved.to_jax_sharding()


for has_a_tree in True, False:
    for is_newer in True, False:
        write = partial(write_orbax, use_ocdbt=has_a_tree, use_zarr3=is_newer)
        CASES[f"orbax-{'ocdbt' if has_a_tree else 'files'}-v{2 + is_newer}"] = write, load_orbax
CASES["orbax-unsharded"] = partial(write_orbax, has_shardings=False), load_orbax


def summary(x):
    values = np.abs(x.astype(np.complex128)) if x.dtype.kind == "c" else x.astype(np.float64)
    finite = values[np.isfinite(values)]
    return x.size - finite.size, np.abs(finite).sum(), np.linalg.norm(finite), finite.max(initial=-np.inf)


def summaries(case, path):
    """Gives what the library loads, or None if it refuses."""
    try:
        return {name: (x.shape, summary(x)) for name, x in CASES[case][1](path).items()}
    except Exception:
        return None


def disagreement(report, loaded):
    found = {tensor.name: tensor for file in report.files for tensor in file.tensors}
    for name, (shape, expected) in loaded.items():
        if not (own := found.get(name)) or own.shape != shape or own.nan is None:
            return f"{name} was not read with the shape {shape}"
        measured = own.nan + own.posinf + own.neginf, own.l1, own.l2, -np.inf if own.max is None else own.max
        if not np.allclose(np.array(measured, float), expected, 1e-6, 0):
            return f"{name} has {measured}, and its library gives {expected}"
    return None


def damage(path, chance):
    """Cuts, deletes or overwrites a part of one file. Headers are small, so its two ends are hit most often."""
    file = chance.choice(sorted(p for p in path.rglob("*") if p.is_file())) if path.is_dir() else path
    data, way = bytearray(file.read_bytes()), chance.choice(["bit", "bit", "bytes", "zeros", "cut", "lost"])
    place = chance.randrange(min(len(data), chance.choice([600, 5000, len(data)])))
    place = len(data) - 1 - place if chance.random() < 0.2 else place
    if way == "lost" and path.is_dir():
        file.unlink()
        return f"{file.relative_to(path)} lost"
    size = len(data[place : place + chance.choice([2, 8, 512])])
    if way == "bit":
        data[place] ^= 1 << chance.randrange(8)
    elif way == "cut":
        del data[place:]
    else:
        data[place : place + size] = bytes(size) if way == "zeros" else chance.randbytes(size)
    file.write_bytes(data)
    return f"{way} at {place} of {file.relative_to(path.parent)}"


def silence():
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


class Library:
    """Loads in another process, which a damaged file may crash or hang."""

    pool = None

    def load(self, case, path):
        self.pool = self.pool or multiprocessing.get_context("spawn").Pool(1, silence)
        try:
            return self.pool.apply_async(summaries, (case, path)).get(PATIENCE)
        except multiprocessing.TimeoutError:
            self.pool = self.pool.terminate()
            return None


def fuzz(case, sound, rounds, seed, library):
    tally, slowest = Counter(), 0
    for number in range(rounds):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, case)
            (shutil.copytree if sound.is_dir() else shutil.copy)(sound, path)
            what, start = damage(path, random.Random(f"{seed}{case} {number}")), time.perf_counter()
            report = tensorcheck.scan(path)
            slowest = max(slowest, time.perf_counter() - start)
            tally[report.verdict] += 1
            if report.passed:
                loaded = library.load(case, path)
                if problem := "its library refuses it" if loaded is None else disagreement(report, loaded):
                    tally["false passes"] += 1
                    print(f"  {number}: {what}: {problem}")
    print(f"  {dict(tally)}; the slowest took {slowest:.1f} s")
    return tally["false passes"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*")
    parser.add_argument("--fuzz", type=int, default=0)
    parser.add_argument("--seed", default="")
    arguments, faults, library = parser.parse_args(), 0, Library()
    for case in (case for case in CASES if any(word in case for word in arguments.cases or [""])):
        with tempfile.TemporaryDirectory() as folder:
            CASES[case][0](path := Path(folder, case))
            report, loaded = tensorcheck.scan(path), summaries(case, path)
            problem = disagreement(report, loaded) if report.passed else str(report)
            print(f"{case}: {problem or f'{len(loaded)} tensors agree'}", flush=True)
            faults += bool(problem) + (arguments.fuzz and fuzz(case, path, arguments.fuzz, arguments.seed, library))
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
