"""Says how a method's result is built. A method's own attributes and name are not evidence of that."""

from unlearn_core.methods.base import Method
from unlearn_core.methods.exact import Exact
from unlearn_core.methods.fresh import Fresh
from unlearn_core.pipeline.guarantee import Construction


def get_construction(method_type: type[Method]) -> Construction | None:
    """Returns how the product builds the result without the forget set, or None if only an audit can tell."""
    if method_type is Exact:
        return "refit"
    return "retrained" if method_type is Fresh or is_isolated(method_type) else None


def starts_clean(method_type: type[Method]) -> bool:
    """Whether its result is trained from an untrained model on retained rows alone."""
    return get_construction(method_type) == "retrained"


def is_isolated(method_type: type[Method]) -> bool:
    """Whether it is a user's method that `MethodRun` hands only an untrained model and retained rows."""
    return (
        method_type is not Fresh
        and method_type.starts_clean is True
        and method_type.changes_backbone is True
        and set(method_type.reads) <= {"retain"}
    )
