"""Where a server listens, and who may call it."""

import os
import re
import socket
from dataclasses import dataclass
from ipaddress import ip_address
from pathlib import Path
from typing import Any

from funnelrank.errors import UserError

TOKEN_VARIABLE = "FUNNELRANK_TOKEN"


@dataclass(frozen=True)
class Address:
    family: socket.AddressFamily
    place: tuple[Any, ...]

    def url(self, port: int) -> str:
        return (
            f"http://[{self.place[0]}]:{port}" if self.family == socket.AF_INET6 else f"http://{self.place[0]}:{port}"
        )


def resolve(host: str, port: int) -> Address:
    """If the name has several addresses, IPv4 is preferred."""
    if not 0 <= port < 2**16:
        raise UserError(f"--port: {port} is not a port. Give a number up to 65535, or 0 for any free one.")
    try:
        family, *_, place = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM), key=lambda each: each[0])
    except (OSError, UnicodeError):
        raise UserError(f'--host: "{host}" is not an address. Give an address of this machine, or 0.0.0.0.') from None
    return Address(family, place)


def token_for(address: Address, file: str | os.PathLike[str] | None, no_token: bool) -> str | None:
    """The token that callers must send. If one is given, it is required on loopback too."""
    if no_token and file:
        raise UserError("--no-token and --token-file contradict each other. Give only one of them.")
    if no_token:
        return None
    if file:
        try:
            return _checked(Path(file).expanduser().read_text("utf-8-sig", "replace"), f"--token-file: {file}")
        except OSError as error:
            raise UserError(f"--token-file: {file} cannot be read: {error.strerror}.") from None
    if TOKEN_VARIABLE in os.environ:
        return _checked(os.environ[TOKEN_VARIABLE], TOKEN_VARIABLE)
    if not ip_address(address.place[0]).is_loopback:
        raise UserError(
            f"--host: other machines can reach {address.place[0]}, so a token is needed. Set {TOKEN_VARIABLE}, or give "
            "--token-file FILE. To let anyone call the server, give --no-token."
        )
    return None


def _checked(text: str, origin: str) -> str:
    if not re.fullmatch("[!-~]+", token := text.strip()):
        raise UserError(f"{origin} must hold one word of printable ASCII. Make one with `openssl rand -hex 32`.")
    return token
