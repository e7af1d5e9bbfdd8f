"""The command ofu-serve, on loopback."""

import os
import socket
import sys
from unittest import mock

import pytest

import programs
import servers

pytest.importorskip("fastapi")


@pytest.mark.slow
def test_a_killed_server_keeps_its_acknowledged_labels_and_a_stopped_one_keeps_all(
    toy_ckpt, toy_folder, tmp_path
):
    files = [path.read_bytes() for path in sorted(toy_folder.glob("red/*.png"))[:12]]
    keys = [f"ckpt={toy_ckpt}", f"out={tmp_path}", "port=0", "upload_seconds=1"]
    gate = "/streams/..%2Fx"

    with mock.patch.dict(os.environ, OFU_TOKEN="abc"), servers.forked(*keys) as (process, client):
        assert client.get("/streams").status_code == 401
        client.headers["Authorization"] = "Bearer abc"
        ids = [client.post(f"{gate}/predict", content=file).json()["id"] for file in files]
        labels = [{"id": each, "label": "red"} for each in ids[-4:]]
        assert client.post(f"{gate}/labels", json=labels).json()["accepted"] == 4
        acknowledged = client.get(gate).json()
        client.post(f"{gate}/predict", content=files[0])
        process.kill()
    assert (acknowledged["signals"]["labels"], acknowledged["images"]) == (4, 12)

    with servers.forked(*keys) as (process, client):
        assert client.get("/streams").json() == ["../x"]
        assert client.get(gate).json() == acknowledged
        for length, status in ((10**9, b" 413 "), (100, b" 408 ")):  # Neither body ever comes.
            with socket.create_connection(("127.0.0.1", client.base_url.port), timeout=20) as stalled:
                stalled.sendall(
                    f"POST {gate}/predict HTTP/1.1\r\nHost: a\r\nContent-Length: {length}\r\n\r\n".encode()
                )
                assert status in stalled.recv(100)
        client.post(f"{gate}/predict", content=files[0])
        process.terminate()
        process.join(30)
        assert process.exitcode == 0
    programs.run("report", tmp_path)
    assert "1 stream · 13 images" in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "already holds streams" in programs.refused("serve", *keys, "resume=false")


def test_mistakes_get_one_line_and_leave_no_folder(toy_ckpt, tmp_path):
    def refused(*more):
        return programs.refused("serve", f"ckpt={toy_ckpt}", f"out={tmp_path / 'out'}", "port=0", *more)

    assert "Did you mean 'max_queue'" in refused("max_queu=3")
    assert "max_queue must be a whole number" in refused("max_queue=0")
    assert "device=abacus" in refused("device=abacus")
    assert "is a file" in refused(f"out={toy_ckpt}")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Cannot listen" in refused(f"port={taken.getsockname()[1]}")
    with mock.patch.dict(os.environ, OFU_TOKEN=""):
        assert "OFU_TOKEN is empty" in refused()
    with mock.patch.dict(sys.modules, uvicorn=None):
        assert "ofu[serve]" in refused()
    assert not list(tmp_path.iterdir())
