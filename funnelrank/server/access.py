"""Decides which address a server listens on, and which token its callers must send."""

import os
import re
import socket
from dataclasses import dataclass, field
from ipaddress import ip_address
from pathlib import Path
from typing import Any

from funnelrank.errors import UserError

TOKEN_VARIABLE = "FUNNELRANK_TOKEN"
EVENTS_TOKEN_VARIABLE = "FUNNELRANK_EVENTS_TOKEN"


@dataclass(frozen=True)
class Access:
    """Says who may call what. An empty token lets anyone."""

    token: str = field(default="", repr=False)
    events_token: str = field(default="", repr=False)
    may_explain: bool = True
    """Whether a request may ask for its features, which hold what a user did."""


@dataclass(frozen=True)
class Address:
    """An address to listen on, as `socket.getaddrinfo` gives it."""

    family: socket.AddressFamily
    sockaddr: tuple[Any, ...]

    @property
    def host(self) -> str:
        return self.sockaddr[0]

    @property
    def port(self) -> int:
        """The port that was asked for, which is 0 for any free one."""
        return self.sockaddr[1]

    @property
    def is_loopback(self) -> bool:
        return ip_address(self.host).is_loopback

    def url(self, port: int) -> str:
        host = f"[{self.host}]" if self.family == socket.AF_INET6 else self.host
        return f"http://{host}:{port}"


def resolve(host: str, port: int) -> Address:
    """Returns the address of `--host` and `--port`. If the name has several addresses, IPv4 is preferred."""
    if not 0 <= port < 2**16:
        raise UserError(f"--port: {port} is not a port. Give a number up to 65535, or 0 for any free one.")
    try:
        candidates = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise UserError(f'--host: "{host}" is not an address. Give an address of this machine, or 0.0.0.0.') from None
    addresses = [Address(family, sockaddr) for family, *_, sockaddr in candidates]
    return min(addresses, key=lambda address: address.family)


def token_for(address: Address, file: str | os.PathLike[str] | None, no_token: bool) -> str | None:
    """Returns the token that callers must send, or None. If one is given, it is required on loopback too."""
    if no_token and file:
        raise UserError("--no-token and --token-file contradict each other. Give only one of them.")
    if no_token:
        return None
    token = _given_token(file, "--token-file", TOKEN_VARIABLE)
    if not token and not address.is_loopback:
        raise UserError(
            f"--host: other machines can reach {address.host}, so a token is needed. Set {TOKEN_VARIABLE}, or give "
            "--token-file FILE. To let anyone call the server, give --no-token."
        )
    return token


def access_with_state(address: Address, token: str | None, events_file: str | os.PathLike[str] | None) -> Access:
    """Returns the rules of a server that has a state. On loopback, the token for scoring may also post events."""
    events_token = _given_token(events_file, "--events-token-file", EVENTS_TOKEN_VARIABLE)
    if events_token and events_token == token:
        raise UserError("The token for events must differ from the one for scoring, or any caller could post events.")
    if not events_token and not address.is_loopback:
        raise UserError(
            f"--host: other machines can reach {address.host}, so /events needs a token of its own. Set "
            f"{EVENTS_TOKEN_VARIABLE}, or give --events-token-file FILE."
        )
    return Access(token or "", events_token or token or "", may_explain=bool(token) or address.is_loopback)


def _given_token(file: str | os.PathLike[str] | None, option: str, variable: str) -> str | None:
    if not file:
        return _parse_token(os.environ[variable], variable) if variable in os.environ else None
    try:
        text = Path(file).expanduser().read_text("utf-8-sig", "replace")
    except OSError as error:
        raise UserError(f"{option}: {file} cannot be read: {error.strerror}.") from None
    return _parse_token(text, f"{option}: {file}")


def _parse_token(text: str, origin: str) -> str:
    token = text.strip()
    if not re.fullmatch("[!-~]+", token):
        raise UserError(f"{origin} must hold one word of printable ASCII. Make one with `openssl rand -hex 32`.")
    return token
