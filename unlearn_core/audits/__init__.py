"""The audits, which tell forgetting from hiding, one to a file."""

from unlearn_core.audits.base import Audit, ModelAudit, ShadowAudit
from unlearn_core.audits.recovery import Recovery
from unlearn_core.audits.ulira import Ulira

__all__ = ["AUDITS", "Audit", "ModelAudit", "ShadowAudit"]

AUDITS: dict[str, type[Audit]] = {
    "recovery": Recovery,
    "ulira": Ulira,
}
