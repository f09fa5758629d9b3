import socket
from pathlib import Path

import pytest

import funnelrank
from funnelrank import UserError
from funnelrank.server.access import resolve, token_for
from tests.server.client import serving

RELEASED = Path(__file__).parents[1] / "released/version1"


@pytest.fixture(autouse=True)
def no_token(monkeypatch):
    monkeypatch.delenv("FUNNELRANK_TOKEN", raising=False)


@pytest.mark.parametrize("host", ["0.0.0.0", "::"])
def test_beyond_loopback_a_token_is_needed_unless_it_is_waived(host, monkeypatch):
    with pytest.raises(UserError, match="a token is needed"):
        token_for(resolve(host, 0), None, no_token=False)
    assert token_for(resolve(host, 0), None, no_token=True) is None
    monkeypatch.setenv("FUNNELRANK_TOKEN", "secret")
    assert token_for(resolve(host, 0), None, no_token=False) == "secret"
    monkeypatch.setenv("FUNNELRANK_TOKEN", " ")
    with pytest.raises(UserError, match="FUNNELRANK_TOKEN must hold one word"):
        token_for(resolve(host, 0), None, no_token=False)


def test_only_the_probes_and_the_metrics_are_open_without_the_token(tmp_path):
    (tmp_path / "token").write_bytes(b"\xef\xbb\xbfsecret\r\n")
    with serving(RELEASED / "bundle", tmp_path, "--token-file", tmp_path / "token") as server:
        for path, body in (("/score", {"candidates": []}), ("/schema", None), ("/openapi.json", None)):
            assert server.call(path, body)[0] == 401
            assert server.call(path, body, Authorization="Bearer secret")[0] == 200
            for wrong in ("Bearer secre", "Bearer", "secret", "Basic secret", "Bearer sécret"):
                assert server.call(path, body, Authorization=wrong)[0] == 401
        assert [server.call(path)[0] for path in ("/healthz", "/readyz", "/metrics")] == [200] * 3
        assert b"secret" not in Path(f"/proc/{server.workers[0]}/cmdline").read_bytes() + server.log.read_bytes()


def test_a_mistake_is_reported_before_any_worker_starts(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for options, message in [
            ({"port": taken.getsockname()[1]}, "cannot listen on .*: Address already in use"),
            ({"port": 70_000}, "is not a port"),
            ({"workers": 0}, "--workers"),
            ({"poll": float("nan")}, "--poll"),
            ({"token_file": tmp_path / "none"}, "cannot be read"),
            ({"token_file": tmp_path / "none", "no_token": True}, "contradict"),
            ({"port": 0}, "is not a complete bundle"),
        ]:
            with pytest.raises(UserError, match=message):
                funnelrank.serve(tmp_path, **options)
