"""The requests that a scan makes of a web server on loopback."""

import sys
import tempfile

from harness import HERE, Table, checkpoint, scan

sys.path.append(str(HERE.parent.parent))

from tests.servers import Web


def main(folder: str) -> None:
    table, requests = Table("URLs"), []
    with Web() as web:
        web.files["model.safetensors"] = checkpoint(folder, "experts").read_bytes()
        for options in (), ("--cast", "fp16"):
            web.replies.clear()
            scan(f"{web.url}/model.safetensors", *options)
            requests.append(len(web.replies))
        web.shutdown()
    plain, cast = requests
    table.add("`--cast` of 10,000 tensors", f"{cast:,} requests; without it {plain:,}", cast / plain, "x", 1)
    table.exit()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
