import threading
from http.server import ThreadingHTTPServer

import pytest

from support.batches import Echo, inspected
from vlmesh.cli.batch import sender as batch_sender


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(batch_sender, "FIRST_WAIT_S", 0.001)
    with ThreadingHTTPServer(("127.0.0.1", 0), Echo) as server:
        server.bodies, server.status = [], lambda body: 200
        server.model, server.revision, server.answer = {"id": "served", "owned_by": "vlmesh"}, "1", lambda body: body
        server.inspect, server.error, server.adapters = inspected, {}, []
        monkeypatch.setenv("VLMESH_URL", f"127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
