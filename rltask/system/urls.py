"""Keeping a URL's password out of everything that is printed, drawn or written."""

import re
import urllib.parse

_MASK = "***"
# urlsplit would end a password at a slash, which cloud keys have. A port is no password.
_PASSWORD = re.compile(r"""(\w:/{1,2}[^\s/:'"]*:)(?!\d+[/\s])(\S+|[^\n/'"]+)(?=@)""")
_TOKEN = re.compile(r"""([?&][\w-]*(?:password|secret|sig|signature|token)=)([^\s&'"]+)""", re.I)


def masked(text: str) -> str:
    """Returns the text with a mask for the password, or the token, of each URL in it."""
    if ":/" not in text:
        return text
    return _TOKEN.sub(rf"\1{_MASK}", _PASSWORD.sub(rf"\1{_MASK}", text))


def has_secret(url: str) -> bool:
    return masked(url) != url


def masked_as_in(url: str, text: str) -> str:
    """As `masked`, for a client's message, which may quote any piece of this URL's password."""
    secrets = {found[2] for pattern in (_PASSWORD, _TOKEN) for found in pattern.finditer(url)}
    secrets |= {urllib.parse.unquote(secret) for secret in secrets}
    pieces = {piece for secret in secrets for piece in re.split(r"[/@:#?]", secret) if piece[2:]}
    for secret in sorted(secrets | pieces, key=len, reverse=True):
        text = text.replace(secret, _MASK)
    return masked(text)
