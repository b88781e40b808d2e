"""Network addresses, as `host:port`."""

import re

from mtf_bert.messages import UserError, quote


def split_address(address: str) -> tuple[str, int]:
    found = re.fullmatch(r"(?:\[([0-9a-fA-F:]+)\]|([\w-]{1,63}(?:\.[\w-]{1,63})*)):(\d{1,5})", address, re.ASCII)
    if not found or not 0 < int(found[3]) < 65536:
        raise UserError(f"{quote(address)} is not an address. Write it as host:port, such as node1:2222.")
    return found[1] or found[2], int(found[3])


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
