"""What the parts of one ingress share."""

import secrets
from dataclasses import dataclass, field

from batonserve.router.registry.ingress_report import IngressReport
from batonserve.scaling import Scaling


def _new_report() -> IngressReport:
    return IngressReport(f"ingress-{secrets.token_hex(4)}")


@dataclass(eq=False)
class IngressState:
    report: IngressReport = field(default_factory=_new_report)
    """Each part adds its own counts, and the other ingresses read the whole from the registry."""
    scaling: Scaling = field(default_factory=Scaling)
    """The live settings, as they were last read from the registry."""
