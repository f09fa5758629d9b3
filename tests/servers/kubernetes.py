"""A real Kubernetes API server and its etcd, on loopback. There is no node and no controller, so no pod runs."""

import json
import secrets
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import yaml

from tests.servers.processes import LOOPBACK, free_ports, inherited_env, running, tool, wait_until


class Refused(OSError):
    """What kubectl said."""


@dataclass(frozen=True)
class Kubernetes:
    folder: Path
    port: int

    @property
    def certificate(self) -> Path:
        return self.folder / "apiserver.crt"

    def kubectl(self, *arguments: str, objects: list[dict] | None = None) -> str:
        """As an administrator. A warning counts as a refusal."""
        command = [tool("kubectl"), *arguments, "--warnings-as-errors", *(["--filename=-"] if objects else [])]
        env = inherited_env() | {"HOME": str(self.folder), "KUBECONFIG": str(self.folder / "kubeconfig")}
        text = "\n".join(map(json.dumps, objects or []))
        done = subprocess.run(command, input=text, env=env, capture_output=True, text=True, timeout=120)
        if done.returncode:
            raise Refused(done.stderr)
        return done.stdout


@contextmanager
def api_server(folder: Path) -> Iterator[Kubernetes]:
    port, *etcd_ports = free_ports(3)
    client, peer = (f"http://{LOOPBACK}:{each}" for each in etcd_ports)
    server, token = Kubernetes(folder, port), secrets.token_hex(16)
    (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    generate_key = [tool("openssl"), "genrsa", "-out", folder / "accounts.key", "2048"]
    subprocess.run(generate_key, check=True, capture_output=True)
    address = {"server": f"https://{LOOPBACK}:{port}", "certificate-authority": str(server.certificate)}
    config = {
        "clusters": [{"name": "test", "cluster": address}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test", "namespace": "funnelrank"}}],
        "current-context": "test",
    }
    (folder / "kubeconfig").write_text(yaml.safe_dump(config))
    etcd = [
        tool("etcd"),
        f"--listen-client-urls={client}",
        f"--advertise-client-urls={client}",
        f"--listen-peer-urls={peer}",
        f"--initial-advertise-peer-urls={peer}",
        f"--initial-cluster=default={peer}",
    ]
    api = [
        tool("kube-apiserver"),
        f"--etcd-servers={client}",
        f"--bind-address={LOOPBACK}",
        f"--advertise-address={LOOPBACK}",
        "--endpoint-reconciler-type=none",  # which would refuse a loopback address
        f"--secure-port={port}",
        f"--cert-dir={folder}",
        "--token-auth-file=tokens.csv",
        "--authorization-mode=RBAC",
        f"--service-account-issuer={address['server']}",
        "--service-account-key-file=accounts.key",
        "--service-account-signing-key-file=accounts.key",
        "--service-cluster-ip-range=10.0.0.0/24",
    ]
    with ExitStack() as stack:
        stack.enter_context(running(etcd, inherited_env(), folder / "etcd.log"))
        process = stack.enter_context(running(api, inherited_env(), log := folder / "api.log"))
        wait_until(lambda: server.certificate.exists() and server.kubectl("get", "--raw=/readyz") == "ok", process, log)
        yield server
