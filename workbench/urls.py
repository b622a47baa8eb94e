"""Keeps the passwords, tokens and signed queries of URLs out of files and messages."""

import re

HIDDEN = "***"

# A URL that has been taken for a path has lost one of its slashes.
_URL = re.compile(
    r"""\b(?:[a-z][a-z0-9+]{1,20}://|(?:https?|s?ftp|s3|gs):/)(?!/)[^\s"<>\\]*[^\s"<>\\'.,:;)\]}]""", re.I
)
_PARTS = re.compile(
    r"""(?P<scheme>[^/]*/+)
        (?:(?P<user>[^/]*|[^/@]*:(?!\d+/).*)@)?  # a password may hold a slash, but a port is no password
        (?P<place>[^?#]*)
        (?P<query>.*)""",
    re.VERBOSE | re.DOTALL,
)
_SECRET_NAME = re.compile(r"[?&;#][\w.-]*(sig|signature|token|key|secret|password|pwd|credentials?|auth)=", re.I)
_RANDOM_VALUE = re.compile(r"(?=[a-z]*\d)(?=\d*[a-z])[a-z\d]{20}", re.I)


def without_secrets(url: str) -> str:
    """Returns one URL with `***` in place of its user, password and query. Any query could be a signature."""
    parts = _PARTS.fullmatch(url)
    if parts is None:
        return url
    user = f"{HIDDEN}@" if parts["user"] else ""
    query = f"?{HIDDEN}" if parts["query"] else ""
    return f"{parts['scheme']}{user}{parts['place']}{query}"


def hide_secrets(text: str) -> str:
    """Returns a text in which every URL is `without_secrets`."""
    return _URL.sub(lambda url: without_secrets(url[0]), text)


def _has_secret(url: str) -> bool:
    parts = _PARTS.fullmatch(url)
    assert parts
    user = (parts["user"] or "").replace(HIDDEN, "")
    is_token = bool(user) and url.lower().startswith("http")  # elsewhere a lone name is an account or a container
    return ":" in user or is_token or any(pattern.search(parts["query"]) for pattern in (_SECRET_NAME, _RANDOM_VALUE))


def holds_secret(text: str) -> bool:
    """Returns whether a text has a URL with a password or a token, or with a query that looks like a signature."""
    return any(map(_has_secret, _URL.findall(text)))


def lacks_secret(text: str) -> bool:
    """Returns whether a text has a URL from which a secret has been taken out."""
    return any(f"{HIDDEN}@" in url or f"?{HIDDEN}" in url for url in _URL.findall(text))
