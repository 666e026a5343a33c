"""The format of a seal."""

import json
import random

import pytest
import xxhash

from tensorcheck.checkpoints.seals import Seal, find_sealed, read_seal, write_seal
from tensorcheck.errors import ReadError
from tensorcheck.formats.seal import SealedFile, block_bytes_for, encode, parse
from tensorcheck.storage.location import locate

DATA = random.Random(0).randbytes(10_000)
HASHES = b"".join(xxhash.xxh3_128(DATA[start : start + 4096]).digest() for start in (0, 4096, 8192))
FILES = [SealedFile("unet/modèle.safetensors", 10_000, 4096, HASHES), SealedFile("empty", 0, 4096, b"")]


def by_the_docs(*entries, version=1):
    text = "".join("{size} {block_bytes} {xxh3_128} {name}\0".format(**entry) for entry in entries)
    check = xxhash.xxh3_128_hexdigest(text.encode())
    return json.dumps({"format": "tensorcheck seal", "version": version, "check": check, "files": entries}).encode()


def entry(**changes):
    return {"name": FILES[0].name, "size": 10_000, "block_bytes": 4096, "xxh3_128": HASHES.hex()} | changes


def test_it_is_written_as_the_docs_say():
    assert json.loads(encode(FILES)) == json.loads(by_the_docs(entry(), entry(name="empty", size=0, xxh3_128="")))
    assert parse(encode(FILES)) == FILES


def test_a_block_is_known_by_its_hash():
    file = FILES[0]
    assert [file.span(block) for block in range(file.blocks)] == [range(4096), range(4096, 8192), range(8192, 10_000)]
    assert file.holds(2, DATA[8192:])
    assert not file.holds(2, DATA[8192:-1])
    assert not file.holds(1, DATA[:4096])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_another_spelling_does_no_harm(encoding):
    text = json.dumps(json.loads(encode(FILES)) | {"added later": 1}, indent=2, sort_keys=True, ensure_ascii=False)
    assert parse(text.replace("\n", "\r\n").encode(encoding)) == FILES


def test_a_name_that_is_not_utf8_is_kept():
    files = [FILES[0]._replace(name="caf\udce9: a\\b\n.pt")]
    assert parse(encode(files)) == files


def test_no_flipped_bit_and_no_cut_changes_what_it_says():
    data, refused = encode(FILES), 0
    flipped = (data[:i] + bytes([data[i] ^ 1 << bit]) + data[i + 1 :] for i in range(len(data)) for bit in range(8))
    for damaged in *flipped, *(data[:size] for size in range(len(data))):
        try:
            assert parse(damaged) == FILES
        except ValueError:
            refused += 1
    assert refused > 8.5 * len(data)


@pytest.mark.parametrize("name", ["../a", "a/../../b", "/etc/passwd", "", "a/", "a//b", "./a", "a\0b"])
def test_a_name_cannot_lead_out(name):
    with pytest.raises(ValueError, match="is not the name of a file in its folder"):
        parse(by_the_docs(entry(name=name)))


@pytest.mark.parametrize(
    ("entries", "problem"),
    [
        ([], "lists no file"),
        ([entry(), entry()], "lists a file twice"),
        ([entry(size=20_000)], "a hash for each block"),
        ([entry(size=-1, xxh3_128="")], "impossible"),
        ([entry(block_bytes=0)], "impossible"),
        ([entry(block_bytes=4100)], "impossible"),
        ([entry(size="10000")], "wrong type"),
        ([entry(xxh3_128="z" * 96)], "a character that it cannot have"),
    ],
)
def test_what_no_writer_writes_is_refused(entries, problem):
    with pytest.raises(ValueError, match=f"is damaged: .*{problem}"):
        parse(by_the_docs(*entries))


def test_a_later_version_is_refused_whatever_it_holds():
    with pytest.raises(ValueError, match="has version 2, and this tensorcheck reads up to 1; upgrade"):
        parse(b'{"format": "tensorcheck seal", "version": 2, "files": {}}')


def test_blocks_are_small_enough_to_fetch_and_few_enough_to_list():
    assert block_bytes_for(5 * 10**9, 5 * 10**9) == block_bytes_for(5 * 10**9, 2 * 10**12) == 1 << 20
    assert block_bytes_for(0, 0) == block_bytes_for(10**6, 10**9) == 16 << 10
    assert 10**14 // block_bytes_for(5 * 10**9, 10**14) <= 1 << 21


def test_the_nearest_seal_that_lists_a_file_is_found(tmp_path):
    path, other = tmp_path / FILES[0].name, FILES[1]._replace(name="old name")
    path.parent.mkdir()
    assert find_sealed(locate(str(path))) is None
    write_seal(outer := Seal(str(tmp_path / "tensorcheck.seal"), FILES))
    write_seal(Seal(str(path.with_name("tensorcheck.seal")), [other]))
    assert find_sealed(locate(str(path))) == (outer, FILES[0])
    write_seal(Seal(f"{path}.tensorcheck.seal", [other]))
    assert find_sealed(locate(str(path)))[1] == other._replace(name=path.name)


def test_a_link_in_its_place_is_not_written_through(tmp_path):
    (tmp_path / "blob").write_text("shared")
    (path := tmp_path / "tensorcheck.seal").symlink_to("blob")
    with pytest.raises(ReadError, match="the seal is damaged: it is not valid JSON"):
        read_seal(locate(str(path)))
    write_seal(Seal(str(path), FILES))
    assert ((tmp_path / "blob").read_text(), read_seal(locate(str(path))).files) == ("shared", FILES)
