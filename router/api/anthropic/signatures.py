"""A thinking block's signature. It proves nothing, since a client may write any history that it likes.

Clients drop a block that has none. Where a request hides the thinking, the signature brings it back on the next turn.
"""

import base64
import hashlib

# Clients store signatures with their conversations, so each begins with its format's version.
_SHOWN = "baton1.shown."
_HIDDEN = "baton1.hidden."


def sign(thinking: str, hidden: bool) -> str:
    if hidden:
        return _HIDDEN + base64.b64encode(thinking.encode()).decode()
    return _SHOWN + hashlib.sha256(thinking.encode()).hexdigest()[:32]


def hidden_thinking(signature: str) -> str:
    """Empty for a signature that carries none, such as another server's. A damaged one raises ValueError."""
    if not signature.startswith(_HIDDEN):
        return ""
    return base64.b64decode(signature.removeprefix(_HIDDEN), validate=True).decode()
