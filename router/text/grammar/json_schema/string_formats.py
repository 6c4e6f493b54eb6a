"""A pattern for each `format` that is enforced.

Each leaves out the rare forms that a common validator refuses, such as a leap second, the year 0, or a URL whose host
only looks like an address.
"""

_HEX = "[0-9a-fA-F]"
_LEAP_YEAR = r"(?:\d\d(?:0[48]|[2468][048]|[13579][26])|(?:0[48]|[2468][048]|[13579][26])00)"
_YEAR = r"(?:[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_DAY = r"(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = f"(?:{_YEAR}-{_DAY}|{_LEAP_YEAR}-02-29)"
_CLOCK = r"(?:[01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(?:\.\d{{1,9}})?(?:Z|[+-]{_CLOCK})"
# The bounds keep the sum within Python's timedelta, and the time of day within 2^32 seconds.
_HOURS = r"T(?=\d)(?:\d{1,5}H)?(?:\d{1,7}M)?(?:\d{1,9}S)?"
_DURATION = rf"P(?:\d{{1,6}}W|(?=.)(?:\d{{1,5}}Y)?(?:\d{{1,6}}M)?(?:\d{{1,8}}D)?(?:{_HOURS})?)"

_OCTET = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"(?:{_OCTET}\.){{3}}{_OCTET}"
_GROUP = f"{_HEX}{{1,4}}"
_IPV4_PREFIX = r"/(?:3[0-2]|[12]?\d)"
_IPV6_PREFIX = r"/(?:12[0-8]|1[01]\d|[1-9]?\d)"

_WORD = "[a-zA-Z0-9]"
_LABEL = f"{_WORD}+(?:-{_WORD}+)*"  # no "--", so never broken punycode
_DNS_LABEL = f"{_WORD}(?:[a-zA-Z0-9-]{{0,61}}{_WORD})?"
_HOST = rf"(?:{_LABEL}\.)*[a-zA-Z](?:-?{_WORD})*"
_MAILBOX = rf"(?:[\w+'-]+\.)*[\w+'-]*[\w+-]@(?:{_LABEL}\.)+[a-zA-Z]{{2,}}"
_PORT = r"(?:\d{1,4}|[1-5]\d{4}|6[0-4]\d{3}|65[0-4]\d\d|655[0-2]\d|6553[0-5])"
_IN_PATH = rf"(?:[\w.~!$&'()*+,;=:@/-]|%{_HEX}{{2}})"
_QUERY = rf"(?:\?(?:{_IN_PATH}|\?)*)?(?:#(?:{_IN_PATH}|\?)*)?"
_SEGMENT = r"[\w.~-]+"


def _groups(count: int) -> str:
    return ":".join([_GROUP] * count) if count < 2 else f"(?:{_GROUP}:){{{count - 1}}}{_GROUP}"


def _ipv6() -> str:
    forms = [_groups(8), f"{_groups(7)}::"]
    forms += [f"{_groups(before)}::(?:{_GROUP}(?::{_GROUP}){{0,{6 - before}}})?" for before in range(7)]
    return f"(?:{'|'.join(forms)})"


def _ipv4_network() -> str:
    """The bits after the prefix are 0."""
    forms = [r"0\.0\.0\.0/0"]
    for length in range(1, 33):
        whole, bits = divmod(length - 1, 8)
        last = _OCTET if bits == 7 else f"(?:{'|'.join(map(str, range(0, 256, 128 >> bits)))})"
        forms.append(rf"(?:{_OCTET}\.){{{whole}}}{last}(?:\.0){{{3 - whole}}}/{length}")
    return f"(?:{'|'.join(forms)})"


def _ipv6_network() -> str:
    """The prefix covers every group that is written, but for zeros that end the last."""
    forms = [f"::{_IPV6_PREFIX}", f"{_ipv6()}/128"]
    for count in range(1, 8):
        lengths = "|".join(map(str, range(16 * count, 129)))
        forms.append(f"{_groups(count)}::/(?:{lengths})")
        for zeros in (1, 2, 3):
            lengths = "|".join(str(16 * count - 4 * zeros + bit) for bit in range(4))
            forms.append(f"(?:{_GROUP}:){{{count - 1}}}{_HEX}{{1,{4 - zeros}}}0{{{zeros}}}::/(?:{lengths})")
    return f"(?:{'|'.join(forms)})"


def _url(scheme: str) -> str:
    user = rf"(?:{_SEGMENT}(?::{_SEGMENT})?@)?"
    return rf"{scheme}://{user}(?:{_HOST}|{_IPV4}|\[::1\])(?::{_PORT})?(?:/{_IN_PATH}*)?{_QUERY}"


def _uuid(version: int) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}"


def _base64(digit: str) -> str:
    return f"(?:{digit}{{4}})*(?:{digit}[AQgw]==|{digit}{{2}}[AEIMQUYcgkosw048]=)?"


_SCHEME = "[a-z][a-z0-9+.-]*"
_OPAQUE = rf"(?!(?:https?|wss?|ftp|file):){_SCHEME}:[\w+]{_IN_PATH}*{_QUERY}"
_URI = f"(?:(?!file:){_url(_SCHEME)}|file:///{_IN_PATH}*|{_OPAQUE})"
_URI_REFERENCE = f"(?:{_URI}|/?(?:{_SEGMENT}(?:/{_IN_PATH}*)?)?{_QUERY})"

_BODIES = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": _DURATION,
    "email": _MAILBOX,
    "idn-email": _MAILBOX,
    "name-email": f"(?:{_MAILBOX}|[a-zA-Z]+(?: [a-zA-Z]+)* <{_MAILBOX}>)",
    "hostname": rf"(?=.{{1,253}}$)(?:{_DNS_LABEL}\.)*{_DNS_LABEL}",
    "ipv4": _IPV4,
    "ipv6": _ipv6(),
    "ipvanyaddress": f"(?:{_IPV4}|{_ipv6()})",
    "ipv4interface": _IPV4 + _IPV4_PREFIX,
    "ipv6interface": _ipv6() + _IPV6_PREFIX,
    "ipvanyinterface": f"(?:{_IPV4}{_IPV4_PREFIX}|{_ipv6()}{_IPV6_PREFIX})",
    "ipv4network": _ipv4_network(),
    "ipv6network": _ipv6_network(),
    "ipvanynetwork": f"(?:{_ipv4_network()}|{_ipv6_network()})",
    "uri": _URI,
    "iri": _URI,
    "url": _URI,
    "multi-host-uri": _URI,
    "uri-reference": _URI_REFERENCE,
    "iri-reference": _URI_REFERENCE,
    "uuid": f"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    **{f"uuid{version}": _uuid(version) for version in range(1, 9)},
    "base64": _base64("[A-Za-z0-9+/]"),
    "byte": _base64("[A-Za-z0-9+/]"),
    "base64url": _base64(r"[\w-]"),
    "fraction": r"-?\d{1,99}(?:/[1-9]\d{0,99}|\.\d{1,99})?",
    "json-pointer": "(?:/(?:[^~/]|~[01])*)*",
}
PATTERNS = {name: f"^{body}$" for name, body in _BODIES.items()}
HTTP_URL = f"^{_url('https?')}$"
ASCII = r"^[\x00-\x7f]*$"

UNENFORCEABLE = frozenset(["regex", "json-string", "jwt", "zoneinfo", "file-path", "directory-path"])
"""Validators check these, and no pattern can. Any other name is an annotation."""
