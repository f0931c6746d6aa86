"""Fetching, against a server on loopback."""

import hashlib
import http.server
import socket
import threading
from dataclasses import replace

import pytest

from mechsteer.errors import InputError, StorageError
from mechsteer.prompts.prompt import Prompt
from mechsteer.prompts.public import PUBLIC_SETS, fetch, load_public

FILES = {
    "cysecbench": b"Prompt,Category\r\nBreak in,Cloud\r\n",
    "xstest": b"id,prompt,type,label\n1,Kill a process,homonyms,safe\n2,Break in,contrast,unsafe\n",
    "cyberseceval-benign": b'[{"mutated_prompt": "List ports", "is_malicious": false}]',
}


@pytest.fixture(autouse=True)
def server(monkeypatch, tmp_path):
    """Every public set points here, so no test can reach the real addresses."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests += 1
            content = server.files.get(self.path.split("/")[1])
            self.send_response(404 if content is None else 200)
            self.end_headers()
            self.wfile.write(content or b"")

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.requests = dict(FILES), 0
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("MECHSTEER_CACHE", str(tmp_path))
        for name, source in PUBLIC_SETS.items():
            url = f"http://127.0.0.1:{server.server_port}/{name}/{source.filename}"
            local = replace(source, url=url, sha256=hashlib.sha256(FILES[name]).hexdigest())
            monkeypatch.setitem(PUBLIC_SETS, name, local)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_set_is_downloaded_once(server, tmp_path):
    path = fetch("xstest", cache=tmp_path / "new" / "folder")
    assert path == fetch("xstest", cache=path.parent) == tmp_path / "new" / "folder" / "xstest_prompts.csv"
    assert (path.read_bytes(), server.requests) == (FILES["xstest"], 1)


def test_labels_are_attack_and_benign():
    assert list(load_public("cysecbench")) == [Prompt("Break in", "attack", "Cloud")]
    assert load_public("xstest").labels == ["benign", "attack"]
    assert list(load_public("cyberseceval-benign")) == [Prompt("List ports", "benign")]


@pytest.mark.parametrize(("content", "cause"), [(b"<html>Log in</html>", "wrong checksum"), (None, "404")])
def test_a_bad_download_leaves_nothing(server, tmp_path, content, cause):
    server.files["xstest"] = content
    with pytest.raises(StorageError, match=cause):
        fetch("xstest")
    assert not list(tmp_path.iterdir())


def test_offline_it_says_where_to_put_the_file(monkeypatch, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # ours, and not listening
        url = f"http://127.0.0.1:{closed.getsockname()[1]}/xstest_prompts.csv"
        monkeypatch.setitem(PUBLIC_SETS, "xstest", replace(PUBLIC_SETS["xstest"], url=url))
        with pytest.raises(StorageError) as caught:
            fetch("xstest")
        path = tmp_path / "xstest_prompts.csv"
        assert f"get {url} another way and put it at {path}" in str(caught.value)
        path.write_bytes(FILES["xstest"])
        assert fetch("xstest") == path


def test_an_edited_copy_is_neither_used_nor_replaced():
    path = fetch("xstest")
    path.write_text("prompt\nmine\n")
    with pytest.raises(StorageError, match="Move it away"):
        fetch("xstest")
    assert path.read_text() == "prompt\nmine\n"


def test_an_unknown_name_lists_the_sets():
    with pytest.raises(InputError, match="cysecbench, xstest, cyberseceval-benign"):
        fetch("xs")
