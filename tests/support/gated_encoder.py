"""Our encoder, with a gate before its tower, so that a test sees each tile and decides when it is done.

As a script it takes a folder and a kind, and then the arguments of `vlmesh`. The kind `plain` announces no tower and
ignores `first_row`, as another maker's might.
"""

import sys
import time
from pathlib import Path


class Gate:
    def __init__(self, folder):
        self._log, self._limit = Path(folder, "log"), Path(folder, "limit")
        self._log.touch()

    def program(self, kind="ours"):
        return [sys.executable, __file__, self._log.parent, kind]

    @property
    def seen(self):
        """The red of each tile's first pixel, in the order that they reached the gate."""
        return list(self._log.read_bytes())

    def close(self, after=0):
        """Forgets what was seen, lets so many tiles pass, and holds the next."""
        self._log.write_bytes(b"")
        self._limit.write_bytes(bytes(after))

    def open(self):
        self._limit.unlink(missing_ok=True)

    def wait(self, tile):
        with self._log.open("ab") as log:
            log.write(bytes([tile[0, 0, 0]]))
        try:
            while len(self.seen) > self._limit.stat().st_size:
                time.sleep(0.005)
        except FileNotFoundError:
            pass


def main(folder, kind):
    from vlmesh.cli.main import main
    from vlmesh.vision_encoder import service
    from vlmesh.vision_encoder.encoder import Encoder

    gate, build, embed = Gate(folder), service.EncoderService.__init__, Encoder.embed

    def build_gated(self, model, tower, options, member):
        def encode(tiles, encode=tower.encode):
            gate.wait(tiles[0])
            return encode(tiles)

        tower.encode = encode
        build(self, model, tower, options, member)
        if kind == "plain":
            member.tower = ""

    service.EncoderService.__init__ = build_gated
    if kind == "plain":
        Encoder.embed = lambda self, key, first_row: embed(self, key)
    del sys.argv[1:3]
    main()


if __name__ == "__main__":
    del sys.path[0]  # this folder's modules must hide no others
    main(*sys.argv[1:3])
